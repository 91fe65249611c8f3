import torch

from porosx.calls.inputs.generate import like


def test_a_large_input_is_made_of_the_examples_values_and_its_rows_differ():
    example = torch.randint(5, 90, (9, 2**20), dtype=torch.int8)
    made = like(example, example.shape, torch.Generator().manual_seed(0), 64)
    assert (made.shape, made.dtype, made.min(), made.max()) == (example.shape, torch.int8, 5, 89)
    assert len({tuple(row) for row in torch.cat([made, example])[:, :32].tolist()}) == 18
