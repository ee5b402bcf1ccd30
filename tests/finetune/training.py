import tmask_cache as tc


def finetune(world, device="cpu", **settings):
    settings = {"backbone": world.backbone, "epochs": 2, "precision": "float32", **settings}
    return tc.finetune_network(tc.FinetuneSettings(**settings), world.workspace, tc.Compute(device=device))
