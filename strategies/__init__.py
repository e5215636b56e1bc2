"""The built-in strategies, a module each. They are imported only when used."""

BUILT_IN = {
    "fedstg": "strategies.fedstg:FedSTG",
    "fedstg-plus": "strategies.fedstg_plus:FedSTGPlus",
    "fedridge": "strategies.fedridge:FedRidge",
    "fedavg": "strategies.fedavg:FedAvg",
    "fedprox": "strategies.fedprox:FedProx",
    "fedadam": "strategies.fedadam:FedAdam",
    "scaffold": "strategies.scaffold:Scaffold",
    "ffa-lora": "strategies.ffa_lora:FfaLora",
    "fedmd": "strategies.fedmd:FedMD",
    "feddf": "strategies.feddf:FedDF",
    "fedproto": "strategies.fedproto:FedProto",
    "dp-fedavg": "strategies.dp_fedavg:DpFedAvg",
    "private-evolution": "strategies.private_evolution:PrivateEvolution",
    "popri": "strategies.popri:Popri",
    "central": "strategies.central:Central",
    "dp-synthetic-text": "strategies.dp_synthetic_text:DpSyntheticText",
    "tan": "strategies.tan:Tan",
    "d2p2": "strategies.d2p2:D2p2",
    "local": "strategies.local:Local",
    "zero-shot": "strategies.zero_shot:ZeroShot",
}
