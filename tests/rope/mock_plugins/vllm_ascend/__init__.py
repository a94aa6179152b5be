def register():
    return "mock_platform.VendorPlatform"


def register_ops():
    """Its worker registers the operators, later."""
