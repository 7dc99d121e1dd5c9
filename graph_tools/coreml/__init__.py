"""The Core ML form: writing an ML Program from a checkpoint, and replaying a saved one with numpy."""
