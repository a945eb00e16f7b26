"""Prose for the benchmarks in which a model's answers matter."""

EDITS = [
    (
        "Replace the word Tuesday with Friday",
        "The ferry to the outer islands leaves the north pier every Tuesday at seven in the morning, weather "
        "permitting. Passengers with bicycles should arrive half an hour early, since the racks on the lower deck "
        "fill quickly in summer. The crossing takes a little under three hours and calls at two small harbours on the "
        "way. Hot drinks and sandwiches are sold on board, but the card reader often fails once the boat is out of "
        "sight of land, so it is wise to carry some coins. Dogs travel free if they are kept on a lead. If a sailing "
        "is cancelled, tickets remain valid for any later crossing in the same season.",
    ),
    (
        "Replace the word butter with oil",
        "Peel four large onions and slice them as thinly as you can. Melt the butter in a heavy pan over a low flame, "
        "add the onions with a pinch of salt, and leave them to soften for forty minutes, stirring now and then so "
        "that they do not catch. When they have turned a deep brown, pour in a glass of dry cider and scrape the "
        "bottom of the pan with a wooden spoon. Add a litre of stock, a bay leaf and some thyme, and let the soup "
        "simmer while you toast the bread. Taste it before serving, because the cheese on top will make it saltier "
        "than you expect.",
    ),
    (
        "Replace the word March with April",
        "The committee met on the fourth of March to discuss the state of the footbridge over the mill stream. An "
        "engineer reported that two of the oak beams had rotted where they meet the stone, and that the handrail on "
        "the eastern side was loose. Repairs would cost about a third as much as a new bridge, but might last only "
        "ten years. After a long debate, the members agreed to close the path for the winter, to ask the county for a "
        "grant, and to put up signs showing the way round by the road. The treasurer will bring three estimates to "
        "the next meeting.",
    ),
]
QUESTIONS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "How does a vaccine work?",
    "Give me advice for my first week in a new job.",
    "What caused the fall of the Roman Empire?",
    "Describe an autumn evening in a mountain village.",
    "Explain inflation to a child.",
    "What should I know before adopting a dog?",
    "Compare trains and planes for long journeys.",
    "How do bees make honey?",
    "Write a letter thanking a teacher.",
    "Why do we dream?",
    "Suggest a plan for a rainy weekend.",
    "What makes a good photograph?",
    "How are volcanoes formed?",
    "Argue for or against homework.",
]
