"""NKI source and nothing else. These modules import `nki`, so only the SDK or the emulator can load them."""
