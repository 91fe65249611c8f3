// porosx-run: check a saved model, run it and time it, with no Python.
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <porosx/runtime.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <fstream>
#include <future>
#include <iostream>

namespace {

using Arguments = std::vector<c10::IValue>;
using Clock = std::chrono::steady_clock;

constexpr int kWarmUpCalls = 3, kBurst = 10;
constexpr const char* kUsage = R"(usage: porosx-run FILE [options]

Checks a file that porosx.save wrote, runs it, and prints its outputs' shapes and its latency.

  --inputs PATH   a tuple of arguments that torch.save wrote; else random ones of the compiled shapes
  --outputs PATH  write the first call's result, for torch.load
  --calls N       how many calls each thread times (default 100)
  --threads N     how many threads call at once (default 1)
  --wait          after the first call, wait for a line on standard input before timing
  --device NAME   load onto this device, such as cpu or cuda:1
)";

struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Options {
  std::string file, inputs, outputs;
  std::optional<c10::Device> device;
  int calls = 100, threads = 1;
  bool help = false, wait = false;
};

int count(const std::string& flag, const std::string& text) {
  int number = 0;
  const auto end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  if (end != text.data() + text.size() || number < 1) {
    throw UsageError(flag + " takes a whole number above 0, not '" + text + "'");
  }
  return number;
}

Options parse(const std::vector<std::string>& words) {
  Options options;
  for (std::size_t index = 0; index < words.size(); ++index) {
    const auto& word = words[index];
    const auto value = [&] {
      if (++index == words.size()) throw UsageError(word + " needs a value");
      return words[index];
    };
    if (word == "-h" || word == "--help")
      options.help = true;
    else if (word == "--wait")
      options.wait = true;
    else if (word == "--inputs")
      options.inputs = value();
    else if (word == "--outputs")
      options.outputs = value();
    else if (word == "--calls")
      options.calls = count(word, value());
    else if (word == "--threads")
      options.threads = count(word, value());
    else if (word == "--device")
      options.device = c10::Device(value());
    else if (!word.starts_with('-') && options.file.empty())
      options.file = word;
    else
      throw UsageError("unexpected argument '" + word + "'");
  }
  if (options.file.empty() && !options.help) throw UsageError("which file?");
  return options;
}

Arguments spread(const c10::IValue& value) {
  if (value.isTuple()) return value.toTupleRef().elements().vec();
  return value.isNone() ? Arguments{} : Arguments{value};
}

Arguments read_arguments(const std::string& path, c10::Device device) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path);
  const std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  return spread(torch::jit::pickle_load(bytes).deepcopy(device));
}

void write_result(const std::string& path, const c10::IValue& result) {
  const auto bytes = torch::jit::pickle_save(result);
  std::ofstream file(path, std::ios::binary);
  if (!file.write(bytes.data(), std::ssize(bytes)).flush()) throw std::runtime_error("cannot write " + path);
}

void print_tensors(const char* label, const c10::IValue& value) {
  value.visit([&](const c10::IValue& part) {
    if (!part.isTensor()) return false;
    const auto& tensor = part.toTensor();
    std::cout << label << tensor.scalar_type() << tensor.sizes() << " on " << tensor.device() << '\n';
    return false;
  });
}

void wait_for(c10::Device device) {
  if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
}

struct Times {
  std::vector<double> returned, finished, queued;  // Milliseconds a call.
};

// On a GPU each thread has a stream of its own.
Times time_calls(torch::jit::Module model, const Arguments& shared, c10::Device device, int calls) {
  const c10::NoGradGuard no_grad;
  c10::OptionalStreamGuard stream;
  if (!device.is_cpu()) stream.reset_stream(c10::impl::VirtualGuardImpl(device.type()).getNewStream(device));
  Arguments arguments;  // The model may write to them.
  for (const auto& argument : shared) arguments.push_back(argument.deepcopy());
  Times times;
  for (int call = -kWarmUpCalls; call < calls; ++call) {
    const auto start = Clock::now();
    const auto elapsed = [&] {
      return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
    };
    model.forward(arguments);
    if (call >= 0) times.returned.push_back(elapsed());
    wait_for(device);
    if (call >= 0) times.finished.push_back(elapsed());
  }
  for (int call = 0; !device.is_cpu() && call < calls; call += kBurst) {
    const auto start = Clock::now();
    for (int at = 0; at < kBurst; ++at) model.forward(arguments);
    times.queued.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count() / kBurst);
    wait_for(device);
  }
  return times;
}

void run(const Options& options) {
  porosx::check_file(options.file);
  const c10::NoGradGuard no_grad;
  auto model = torch::jit::load(options.file, options.device);
  const auto device = model.attr("anchor").toTensor().device();
  const auto arguments = options.inputs.empty() ? spread(model.run_method("example_inputs"))
                                                : read_arguments(options.inputs, device);

  for (const auto& argument : arguments) print_tensors("input     ", argument);
  const auto result = model.forward(arguments);
  print_tensors("output    ", result);
  if (!options.outputs.empty()) write_result(options.outputs, result);
  const auto stats = porosx::stats();
  std::cout << "segments  " << stats.engine_calls << " ran in an engine, " << stats.fallback_calls
            << " fell back\n";

  wait_for(device);
  if (options.wait) std::cin.get();  // It flushes std::cout.
  std::vector<std::future<Times>> workers;
  for (int thread = 0; thread < options.threads; ++thread) {
    workers.push_back(std::async(std::launch::async, time_calls, model, arguments, device, options.calls));
  }
  std::vector<double> times, host, queued;
  for (auto& worker : workers) {
    const auto own = worker.get();
    std::ranges::copy(own.finished, std::back_inserter(times));
    std::ranges::copy(own.returned, std::back_inserter(host));
    std::ranges::copy(own.queued, std::back_inserter(queued));
  }
  std::ranges::sort(times);
  std::ranges::sort(host);
  std::cout.precision(3);
  std::cout << std::fixed << "latency   median " << times[times.size() / 2] << " ms, p99 "
            << times[times.size() * 99 / 100] << " ms, over " << times.size() << " calls\n";
  std::cout.precision(4);
  if (device.is_cpu()) return;
  std::ranges::sort(queued);
  std::cout << "host      median " << host[host.size() / 2] << " ms on an idle GPU, median "
            << queued[queued.size() / 2] << " ms back to back\n";
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const auto options = parse({argv + 1, argv + argc});
    if (options.help)
      std::cout << kUsage;
    else
      run(options);
    return 0;
  } catch (const UsageError& error) {
    std::cerr << "porosx-run: " << error.what() << "\n\n" << kUsage;
    return 2;
  } catch (const c10::Error& error) {
    std::cerr << "porosx-run: " << error.what_without_backtrace() << '\n';
  } catch (const std::exception& error) {
    std::cerr << "porosx-run: " << error.what() << '\n';
  }
  return 1;
}
