"""A whole proposal model: backbone, pyramid and RPN, with its files and its handling of images."""
