"""Plans for NInfer, which keeps the whole of Qwen3.8-27B on one RTX 50 card."""
