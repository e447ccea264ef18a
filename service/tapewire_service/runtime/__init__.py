"""Sessions, tensors, tapes, variables and feeds. Both carriers call this; it knows no HTTP."""
