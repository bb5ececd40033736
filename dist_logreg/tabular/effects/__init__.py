"""The effect of each input column on the logits: its importance, and its values on a grid."""
