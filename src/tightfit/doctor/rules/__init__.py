"""Each rule looks at a Case, and yields what it finds."""

from tightfit.doctor.rules import context, ram, speed, starting, vram

RULES = (*starting.RULES, *context.RULES, *vram.RULES, *ram.RULES, *speed.RULES)  # llama.cpp's
