"""Language models in 4 bits: their files, the engines that run them, and the rows."""
