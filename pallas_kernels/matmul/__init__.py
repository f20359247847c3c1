"""The Hopper pipeline that `linear` and `norm_linear` share."""
