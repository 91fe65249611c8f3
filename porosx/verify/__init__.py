"""Check what the compiler makes against PyTorch. docs/verification.md gives the method."""

from porosx.verify.checks import Verifier

__all__ = ["Verifier"]
