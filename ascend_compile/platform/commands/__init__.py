"""The engines that `dump`, `verify` and `bench` drive. Serving imports nothing from here."""
