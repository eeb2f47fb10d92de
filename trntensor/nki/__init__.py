"""Trainium: the chips' facts, the kernels, their launch, and the emulator that proves and profiles them."""
