from tests.functional.conftest import host, real_taps

__all__ = ["host", "real_taps"]
