"""tpembed's Triton kernels and their launchers: tensors in, tensors out.

Internal to tpembed: any name here may change. Launchers trust their arguments, which `tpembed.ops` has checked.
"""
