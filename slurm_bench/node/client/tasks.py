"""Provide the prompts of `content: tasks`: background notes of any length, followed by a realistic request.

Draft acceptance in speculative decoding depends on the output, and the output for random tokens is unlike any real one.
These requests ask for long responses of the usual kinds. None asks to quote the notes, which would inflate acceptance.
The requests were written by a language model.
"""

import random

INTRODUCTION = "That is the end of the notes. Now answer this at length:"
REQUESTS = (
    "Explain how a refrigerator moves heat, step by step, for a reader who has studied no physics.",
    "Write a Python module that parses a cron expression and lists its next ten run times, with tests.",
    "A tank is filled by two pipes in 6 and 9 hours and emptied by a third in 12. Work out every combination of them.",
    "Write a short story about a night guard at a museum who finds that one painting has changed.",
    "Compare renting and buying a home for a family that expects to move in five years, with a worked example.",
    "Design a database schema for a public library, give the SQL, and explain each choice that you make.",
    "Describe the causes of the fall of the Roman Republic, and say which of them you find most convincing.",
    "Plan two weeks of travel through Japan by train for two people on a small budget, day by day.",
    "Prove that there are infinitely many primes, then give a second proof that uses a different idea.",
    "Write a Rust implementation of a least recently used cache, and explain how ownership shapes the design.",
    "Write a letter to a city council that argues for safer cycle lanes and answers the usual objections.",
    "Explain how vaccines train the immune system, and why some of them need a second dose.",
    "Our web service gets slow every Monday morning. Describe how you would find the cause, in order.",
    "Write a dialogue between a chess teacher and a stubborn pupil who has just lost a won game.",
    "Derive the formula for the monthly payment on a loan, and work through three examples by hand.",
    "Write a lesson plan that teaches fractions to children of nine, with exercises and their answers.",
    "Write a JavaScript component for a searchable table with sorting and pages, and explain how it works.",
    "Explain what inflation is, how central banks respond to it, and who gains and loses when they do.",
    "Give a week of vegetarian dinners for four people, with a recipe for each and one shopping list.",
    "Write an essay on whether it can ever be right to break a promise, with examples on both sides.",
    "Three dice are thrown. Find the chance of each possible sum, and explain your method as you go.",
    "Write a shell script that backs up a folder every night and keeps thirty copies, and explain each line.",
    "Describe how the ocean currents shape the climate of Europe, and what could happen if they weakened.",
    "Write a business plan for a small bakery, with its costs, its prices and its main risks.",
    "Explain how public key cryptography works, with a small numerical example that can be checked by hand.",
    "Write the opening chapter of a detective novel that is set on a container ship.",
    "Implement shortest paths in a weighted graph in C++, and analyse the running time of your code.",
    "Write a guide for a new manager on how to give difficult feedback, with sample conversations.",
    "Explain how a star is born, lives and dies, and how its mass decides each of those stages.",
    "Write a training plan that takes a beginner to a half marathon, and explain the reason for each phase.",
    "A ball is thrown from a cliff of 40 metres at 15 metres a second. Find the best angle, showing all your work.",
    "Write a report on a power cut in a hospital: what happened, why it happened, and what should change.",
)
_SUBJECTS = "the team/our office/the school/the council/the company/the doctor/a student/the driver/my father/the city"
_VERBS = "found/changed/opened/moved/checked/needed/sold/built/reported/visited/ordered/closed"
_OBJECTS = (
    "the old road/a new plan/the small room/the first letter/a large house/the main door/the last train/a good book"
)
_TIMES = "last week/this morning/after the meeting/before the storm/during the summer/at night/on the first day"


def background(rng: random.Random, words: int) -> list[str]:
    """Return this many words of plain sentences, whose tokens per word hardly vary under most tokenizers."""
    parts = [text.split("/") for text in (_SUBJECTS, _VERBS, _OBJECTS, _TIMES)]
    notes: list[str] = []
    while len(notes) < words:
        notes += (" ".join(map(rng.choice, parts)).capitalize() + ".").split()
    return notes[:words]


def request(number: int) -> list[str]:
    """Return the words that end the prompt with this number: the introduction, and one of the requests in turn."""
    return f"{INTRODUCTION} {REQUESTS[number % len(REQUESTS)]}".split()
