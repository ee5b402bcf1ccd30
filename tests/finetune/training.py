import tmask_cache as tc


def finetune(world, device="cpu", **settings):
    settings = {"backbone": world.backbone, "epochs": 2, "precision": "float32", **settings}
    return tc.finetune_network(tc.FinetuneSettings(**settings), world.workspace, tc.Compute(device=device))


def paper(world, *words):
    return ["paper", "--backbone", world.backbone, "--frames", 4, "--epochs", 1, "--pipeline", "masking", *words]
