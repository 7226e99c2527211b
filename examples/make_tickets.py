"""Write made-up support tickets into the working folder, for the guide in docs/tag-your-data.md.

Like real ones, they have a long tail of tags, vague wording, typing errors and some wrong tags.
"""

import csv
import random
import sys
from pathlib import Path

# From the most frequent tag to the rarest, each with things that its tickets say.
TOPICS = {
    "billing": "I was charged twice; my bill is too high; there is a fee I do not know; the price went up",
    "login": "I cannot log in; it rejects my password; I am locked out; the sign-in page keeps reloading",
    "delivery": "my parcel has not arrived; the courier never came; tracking is stuck; the box is late",
    "refund": "I want my money back; please refund the order; reverse the payment; you owe me the amount",
    "crash": "the app crashes; it closes by itself; the screen freezes; it quits when I open it",
    "cancel": "cancel my plan; I want to leave; stop my subscription; do not renew it",
    "invoice": "I need an invoice; send me a receipt; the VAT number is missing; my accountant needs a PDF",
    "damaged": "it came broken; the glass is cracked; the box was crushed; there is a deep scratch",
    "slow": "pages take ages; everything is slow; it lags; I wait a minute for each click",
    "address": "I have moved; change my address; the postcode is wrong; send it to my office",
    "coupon": "my coupon fails; the discount is missing; the promo code has expired; I have a voucher",
    "email": "I get no emails; your mail goes to spam; the newsletter stopped; no message reached me",
    "upgrade": "I want the larger plan; how do I upgrade; we need more seats; can I add storage",
    "sync": "my devices do not sync; the phone shows old data; changes vanish on my laptop",
    "two-factor": "the six digits never come; I lost my authenticator; my backup codes are used up",
    "export": "how do I export it all; I need a spreadsheet of my orders; the download is empty",
    "warranty": "is it under warranty; it died after a year; who pays for the repair",
    "privacy": "erase my data; what do you store about me; stop tracking me",
    "api": "the API answers 500; my token is refused; the webhook is silent",
    "fraud": "someone used my card; I never ordered this; my account was hacked",
    "language": "the menus are in French; how do I change the language; the translation is odd",
    "customs": "it is held at the border; I had to pay import duty; customs want a form",
    "accessibility": "my screen reader skips it; the contrast is too low; I cannot use a mouse",
    "gift-card": "my gift card is empty; a present from my aunt will not redeem; what balance is left",
    "printing": "it prints blank pages; the margins are cut off; the printer is not found",
    "recycling": "where do old batteries go; do you take back packaging; can I recycle it",
}
ON_DARK_MODE = ["Is there a dark theme?", "The white screen hurts at night.", "Dark mode turns itself off."]
OPENINGS = ["Hello,", "Hi,", "Good morning.", "Again:", "Since Monday", "After the update", "Sadly", ""]
ENDINGS = ["Please help.", "Thanks!", "This is urgent.", "What can I do?", "I have written before.", ""]
VAGUE = ["something is wrong", "it does not work", "see my last order", "there is a problem with my account"]


def ticket(rng: random.Random) -> tuple[str, str]:
    """A text, and its tags joined by `|`."""
    names, weights = list(TOPICS), [rank**-2.4 for rank in range(4, len(TOPICS) + 4)]
    tags = list(dict.fromkeys(rng.choices(names, weights, k=rng.choice([1, 1, 2, 2, 3]))))
    said = [rng.choice(VAGUE if rng.random() < 0.12 else TOPICS[tag].split("; ")) for tag in tags]
    text = f"{rng.choice(OPENINGS)} {', and '.join(said)}. {rng.choice(ENDINGS)}"
    text = "".join(letter for letter in text if rng.random() > 0.015).strip()
    if rng.random() < 0.03:
        tags[0] = rng.choices(names, weights)[0]
    elif len(tags) > 1 and rng.random() < 0.05:
        tags.pop()
    return f"{text} (order {rng.randrange(10_000, 100_000)})", "|".join(dict.fromkeys(tags))


def main() -> None:
    rng = random.Random(0)
    rows = [(f"T{number}", *ticket(rng)) for number in range(1, 4001)]
    header = ("id", "text", "tags")
    files = {
        "tickets.csv": [header, *rows[:2000]],
        "new.csv": [row[:2] for row in [header, *rows[2000:2020]]],
        "more_tickets.csv": [header, *rows[:3000]],
        "checked.csv": [header, *rows[3000:]],
        "new_tag.csv": [header, *((f"N{row}", text, "dark-mode") for row, text in enumerate(ON_DARK_MODE))],
    }
    if taken := [name for name in files if Path(name).exists()]:
        sys.exit(f"Nothing was written, since these files exist already: {', '.join(taken)}.")
    for name, lines in files.items():
        with Path(name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(lines)
    print(f"Wrote {', '.join(files)}.")


if __name__ == "__main__":
    main()
