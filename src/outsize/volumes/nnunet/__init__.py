"""Segment a scan as nnU-Net's predictor does, by the plans in its checkpoint, in bounded memory."""
