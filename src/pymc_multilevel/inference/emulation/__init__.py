"""``sample_emulated``: sampling through emulators, checked against the simulator."""
