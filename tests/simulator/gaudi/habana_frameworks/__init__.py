"""A stand-in for Intel's `habana_frameworks`, for the simulator."""
