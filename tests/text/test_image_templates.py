"""Every image reaches the prompt once, at its own place, whatever the template does with an image's part."""

import random
import re

import pytest

from forebay.inputs.chat.image_parts import image_part
from forebay.inputs.chat.image_tags import MOVED_NOTE, TaggedChat
from forebay.inputs.chat.messages import as_messages
from forebay.inputs.chat.templates import ChatTemplates
from forebay.inputs.images import Image
from forebay.inputs.images.families import QwenProcessor
from forebay.runtime.errors import InvalidRequest
from forebay.serving.image_prompts import PlannedImage, with_images
from forebay.serving.request import Prompt
from tests.support.vision import file_of, noise

PAD = "<|image_pad|>"
MARKER = f"<|vision_start|>{PAD}<|vision_end|>"
PROCESSOR = QwenProcessor(
    placeholder=PAD, image_token=PAD, text=PAD, resample=3, token_side=32, max_tokens=4, min_pixels=1, max_pixels=4096
)


def template(image, messages="messages"):
    """A template that writes `image` for an image's part."""
    return (
        f"{{% for m in {messages} %}}[{{{{ m.role }}}}]{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}"
        f"{{% for p in m.content %}}{{% if p.type == 'image' %}}{image}{{% else %}}{{{{ p.text }}}}{{% endif %}}"
        "{% endfor %}{% endif %}{% endfor %}"
    )


TEMPLATES = {
    "any role": template(MARKER),
    "users only": template(f"{{% if m.role == 'user' %}}{MARKER}{{% endif %}}"),
    "no system": template(f"{{{{ raise_exception('No.') if m.role == 'system' else '{MARKER}' }}}}"),
    "no images": template(""),
    "twice": template(MARKER * 2),
    "system last": template(
        MARKER,
        "messages | rejectattr('role', 'eq', 'system') | list + messages | selectattr('role', 'eq', 'system') | list",
    ),
    "strings": "{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}{% endfor %}",
    "one message": template(MARKER, "messages[-1:]"),
}


def render(folder, name, messages, **settings):
    """Return the prompt, with each image's number in place of its placeholder."""
    templates = ChatTemplates(folder, {}, fallback=TEMPLATES[name], images=PROCESSOR)
    tagged = TaggedChat(messages)
    prompt = templates.render(tagged.messages, **settings)
    return tagged.place(prompt, PROCESSOR, [f"#{index}" for index in range(99)], 0).prompt


def say(role, *parts):
    content = [{"type": "text", "text": part} if part else image_part(None, "messages") for part in parts]
    return {"role": role, "content": content}


def short(prompt):
    return prompt.replace("<|vision_start|>", "<").replace("<|vision_end|>", ">")


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_image_or_text_is_lost(tmp_path, name):
    for seed in range(25):
        rng = random.Random(seed)
        roles = ["system"] * rng.randrange(2) + rng.choices(["user", "assistant", "tool"], k=rng.randint(1, 5))
        chat = [
            [rng.choice([None, f"(word {turn} {place})"]) for place in range(rng.randint(1, 3))]
            for turn in range(len(roles))
        ]
        prompt = short(render(tmp_path, name, [say(role, *parts) for role, parts in zip(roles, chat, strict=True)]))
        parts = [part for parts in chat for part in parts]
        assert re.findall(r"<#(\d+)>", prompt) == [str(index) for index in range(parts.count(None))], seed
        assert all(prompt.count(part) == 1 for part in filter(None, parts)), seed


def test_an_image_moves_only_if_its_role_has_no_place_for_it(tmp_path):
    chat = [say("user", "A", None), say("assistant", "B"), say("tool", None, "C"), say("tool", "D")]
    assert short(render(tmp_path, "any role", chat)) == "[user]A<#0>[assistant]B[tool]<#1>C[tool]D"
    assert short(render(tmp_path, "strings", chat)) == "[user]A\n<#0>[assistant]B[tool]<#1>\nC[tool]D"
    moved = f"[user]A<#0>[assistant]B[tool]{MOVED_NOTE}C[tool]D[user]<#1>"
    assert short(render(tmp_path, "users only", chat)) == moved


def test_a_template_that_reorders_messages_does_not_swap_their_images(tmp_path):
    prompt = render(tmp_path, "system last", [say("system", None, "A"), say("user", "B", None)])
    assert short(prompt) == f"[user]<#0>B<#1>[system]{MOVED_NOTE}A"


def test_a_message_that_ends_in_an_image_can_be_continued(tmp_path):
    settings = {"add_generation_prompt": False, "continue_final_message": True}
    assert short(render(tmp_path, "any role", [say("user", "A", None)], **settings)) == "[user]A<#0>"


def test_a_placeholder_with_no_image_is_refused():
    with pytest.raises(InvalidRequest, match="2 image placeholders for 1 images"):
        TaggedChat([say("user", None)]).place(PAD * 2, PROCESSOR, [PAD], 0)


def test_a_position_follows_the_text_around_it():
    tagged = TaggedChat([say("user", None, None)])
    placed = tagged.place(f"a{PAD}b{PAD}c", PROCESSOR, ["#", "##"], len(f"a{PAD}"))
    assert placed.prompt[placed.position :] == "b##c"


def test_branch_points_move_with_the_tokens_of_earlier_images():
    image = Image.from_bytes(file_of(noise(64, 64)))
    planned = PlannedImage(image, PROCESSOR.layout(64, 64), "messages")
    prompt = with_images(Prompt([1, 9, 2, 9, 3], branch_points=(1, 3, 4)), [planned] * 2, PROCESSOR, 9)
    assert list(prompt.ids) == [1, 9, 9, 9, 9, 2, 9, 9, 9, 9, 3]
    assert [span.start for span in prompt.spans] == [1, 6] and prompt.branch_points == (1, 6, 10)


def test_a_text_with_a_key_for_media_gets_no_placeholder(tmp_path):
    by_key = template(MARKER).replace("p.type == 'image'", "'image' in p or 'image_url' in p or 'video' in p")
    templates = ChatTemplates(tmp_path, {}, fallback=by_key, images=PROCESSOR)
    for key in "image", "image_url", "video":
        content = [{"type": "text", "text": "", key: ""}, {"type": "text", "text": "A"}]
        assert templates.render(as_messages([{"role": "user", "content": content}])) == "[user]A"
