"""The actor and the critic as plain torch modules, and the actor's export to ONNX.

The attribute names of these modules are checkpoint keys and ONNX input names, and they seed the first
weights. A class may be renamed freely, but an attribute only with a migration.
Thread: the training thread.
May import: `config`. Not Ray.
"""
