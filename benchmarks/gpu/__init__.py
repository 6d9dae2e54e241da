"""Tables on a GPU, and beside one, against torch and FBGEMM."""
