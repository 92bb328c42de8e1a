"""Large files, of models and engines alike: downloads, checksums, room and progress."""
