"""The prompts of the built-in tasks, and the default prompt for a user's own task.

Placeholders come late in a template, so that the prompts of a batch share a long prefix.
"""

from fedsyn.config.schema import PromptConfig
from fedsyn.data.banking77 import INTENTS
from fedsyn.data.examples import Task
from fedsyn.data.languages import languages_of

LANGUAGE = "data-language"  # the default prompt's attribute, for texts that are not English

_MOVIE_REVIEWS = PromptConfig(
    system="You are a film critic.",
    user="Write one sentence from a {label} review of a {genre}, about its {aspect}.",
    labels={"negative": "very negative", "positive": "very positive"},
    attributes={
        "genre": ["comedy", "drama", "thriller", "romance", "documentary", "horror film"],
        "aspect": [
            *("acting", "plot", "script", "direction", "pacing", "characters"),
            *("ending", "dialogue", "visuals", "humor", "ideas", "mood"),
        ],
    },
    openings=[
        *('"The', '"A', '"An', '"This', '"It', '"Its', '"What', '"One', '"I', '"There'),
        *('"If', '"Despite', '"While', '"Even', '"For', '"With', '"Not', '"You'),
    ],
)

_TOPICS = [
    *("travel", "money", "health", "history", "science", "sport", "food", "politics"),
    *("music", "school", "work", "family", "computers", "nature", "cities", "books"),
]
_QUESTION_WORDS = ["What", "How", "Why", "Which", "Where", "When", "Who", "Is", "Can"]
# Asked for "messages", a small model writes little but "Dear Bank,".
_BANK_QUESTIONS = "short questions that customers ask their bank's support"

_BUILTIN = {
    "sst2": _MOVIE_REVIEWS,
    "rotten-tomatoes": _MOVIE_REVIEWS,
    "banking77": PromptConfig(
        system="",
        user=f"Give examples of {_BANK_QUESTIONS}, on the subject of {{label}}.",
        lead=f'Here are some {_BANK_QUESTIONS} about {{label}}:\n\n1. "',
        labels={name: name.replace("_", " ").rstrip("?").lower() for name in INTENTS},
        openings=[""],
    ),
    "qqp": PromptConfig(
        system="You write pairs of short questions, as people ask them on a forum.",
        user="Write two questions that {label}. The topic is {topic}.",
        labels={
            "not_duplicate": "ask for different things",
            "duplicate": "ask the same thing in different words",
        },
        attributes={"topic": _TOPICS},
        openings=_QUESTION_WORDS,
        parts=["Question 1", "Question 2"],
    ),
    "qnli": PromptConfig(
        system="You write a question and one sentence from an encyclopedia.",
        user="Write a question, then a sentence that {label}. The topic is {topic}.",
        labels={
            "entailment": "contains its answer",
            "not_entailment": "is on the same subject but does not answer it",
        },
        attributes={"topic": _TOPICS},
        openings=_QUESTION_WORDS[:7],
        parts=["Question", "Sentence"],
    ),
    "mnli": PromptConfig(
        system="You write examples of natural language inference.",
        user="Write a one-sentence premise, then a short hypothesis that {label}. "
        "The topic is {topic}.",
        labels={
            "entailment": "must be true if the premise is",
            "neutral": "may or may not be true, given the premise",
            "contradiction": "cannot be true if the premise is",
        },
        attributes={"topic": _TOPICS},
        openings=["The", "A", "In", "He", "She", "We", "They", "I", "Many", "After"],
        parts=["Premise", "Hypothesis"],
    ),
}


def complete_prompt(
    given: PromptConfig, task: Task, stored: PromptConfig | None = None, is_used: bool = True
) -> PromptConfig:
    """Fill the keys that the config leaves out from the task's default prompt.

    Its language is that of the test rows, which are public. A resumed run keeps the `stored` one.
    """
    default = _BUILTIN.get(task.builtin or "") or _from_label_names(task)
    if stored:
        default = _in_languages(default, (stored.attributes or {}).get(LANGUAGE))
    elif is_used and not (task.builtin or (given.user and given.openings)):
        default = _in_languages(default, _languages(task))
    changes = given.model_dump(exclude_none=True)
    for table in ("labels", "attributes"):
        if table in changes:
            changes[table] = (getattr(default, table) or {}) | changes[table]
    return default.model_copy(update=changes)


def _languages(task: Task) -> list[str] | None:
    """Without test rows, only the labels' names show the language."""
    texts = task.test.texts if task.tests else []
    found = languages_of(texts or [(name,) for name in task.label_names if not name.isascii()])
    return found if found is None else found or ["the language of the classes' names"]


def _in_languages(prompt: PromptConfig, languages: list[str] | None) -> PromptConfig:
    """Ask for the language, and drop the openings, which would start an English sentence."""
    if not languages:
        return prompt
    user = f"{prompt.user} Write it in {{{LANGUAGE}}}."
    changes = {"user": user, "attributes": {LANGUAGE: languages}, "openings": ['"']}
    return prompt.model_copy(update=changes)


def _from_label_names(task: Task) -> PromptConfig:
    """Use column and label names only, so that a prompt never quotes private data."""
    parts = [column.replace("_", " ").capitalize() for column in task.text_columns]
    is_pair = len(parts) == 2
    # Past a few dozen, a list of the classes only drowns the request.
    names = [name.replace("_", " ") for name in task.label_names]
    classes = f" Its classes are: {', '.join(names)}." if len(names) <= 30 else ""
    subject = f"pair ({parts[0]}, {parts[1]})" if is_pair else parts[0].lower()
    return PromptConfig(
        system=f"You write realistic examples for a text classifier.{classes}".replace("{", "("),
        user=f'Write one short {subject.replace("{", "(")} of the class "{{label}}". '
        "Give the example alone.",
        labels=dict(zip(task.label_names, names, strict=True)),
        # An open quotation mark keeps a model from starting with "Sure, here is".
        openings=['"', '"The', '"A', '"I', '"This', '"We', '"My', '"It'],
        parts=parts if is_pair else None,
    )
