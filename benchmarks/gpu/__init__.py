"""Tables and volumes on a GPU, against torch, FBGEMM and MONAI."""
