from tests.report.made import Made
from tmask_cache.report.sections.shortcuts import shortcuts_section


def test_tempo_and_sampled_queries_are_set_against_exact_training_with_the_same_mask(tmp_path):
    made = Made(tmp_path, subjects=8)
    made.run(lambda clip: False, mask="none")
    made.run(lambda clip: clip["label"] in "ab", mask="tmask")
    made.run(lambda clip: clip["label"] in "a", mask="tmask", train_queries=64)
    made.run(lambda clip: clip["view"] != "front" or clip["label"] in "ab", mask="tmask", probe="tempo", lr=0.1)

    def differences(stem):
        return [(row["Balanced: Difference"], row["Balanced: Verdict"]) for row in made.table(shortcuts_section, stem)]

    assert differences("tempo") == [(0, "within noise"), (50, "Tempo better")]
    assert differences("queries") == [(-25, "Sampling worse")] * 2
