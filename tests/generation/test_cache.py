from fedsyn.generation.in_process import InProcessBackend


def test_cached_texts_change_no_number_and_a_trained_generator_writes_its_own(
    run_locally, toy_run, tmp_path, monkeypatch
):
    complete, calls = InProcessBackend.complete, []

    def counted(self, chats, *rest):
        calls.append(len(chats))
        return complete(self, chats, *rest)

    def texts_written(*overrides):
        calls.clear()
        run = run_locally(f"generator.cache={tmp_path}", *overrides)
        return run, sum(calls)

    monkeypatch.setattr(InProcessBackend, "complete", counted)
    frozen = ["strategy.name=zero-shot", "rounds=1", "generator.texts-per-round=64"]
    first, written = texts_written(*frozen)
    again, rewritten = texts_written(*frozen)
    assert written >= 64 and rewritten == 0 and again.numbers() == first.numbers()
    assert first.read_result()["seconds_saved"] == 0 != again.read_result()["seconds_saved"]
    assert texts_written(*frozen, "generator.temperature=1.5")[1] >= 64

    cached = set(tmp_path.glob("*.json"))
    trained, by_fedstg = texts_written()
    assert trained.numbers() == toy_run.numbers() and set(tmp_path.glob("*.json")) == cached
    assert by_fedstg == trained.read_result()["texts"]["generated"] - written

    for file in cached:
        file.write_text("{")
    assert texts_written(*frozen)[0].numbers() == first.numbers()
