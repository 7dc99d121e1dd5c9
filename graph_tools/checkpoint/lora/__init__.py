"""PEFT's LoRA adapters, merged as their base is read."""
