"""llama.cpp as a family. Its planner, drivers and rules are in the layers below."""
