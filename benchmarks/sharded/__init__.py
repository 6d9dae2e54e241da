"""A DLRM with sharded tables on two workers, against TorchRec's, and a perceptron against DDP."""
