"""The built-in strategies, one file each. They are imported only when used."""

BUILT_IN = {
    "fedstg": "strategies.fedstg:FedSTG",
    "central": "strategies.central:Central",
    "local": "strategies.local:Local",
    "zero-shot": "strategies.zero_shot:ZeroShot",
}
