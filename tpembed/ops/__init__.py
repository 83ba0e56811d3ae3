"""Each operation's checks, autograd and steps. The public names are in `tpembed.functional`."""
