"""The English abbreviations, units and currencies that the splitter and the normaliser know."""

import re

TITLES = {  # these stand before a name
    "Mr": "Mister",
    "Mrs": "Missus",
    "Ms": "Miz",
    "Dr": "Doctor",
    "Prof": "Professor",
    "St": "Saint",
    "Mt": "Mount",
    "Ft": "Fort",
    "Gen": "General",
    "Gov": "Governor",
    "Sen": "Senator",
    "Rep": "Representative",
    "Rev": "Reverend",
    "Capt": "Captain",
    "Col": "Colonel",
    "Lt": "Lieutenant",
    "Sgt": "Sergeant",
}

SHORT_FORMS = {
    "e.g": "for example",
    "E.g": "For example",
    "i.e": "that is",
    "I.e": "That is",
    "etc": "et cetera",
    "vs": "versus",
    "approx": "approximately",
    "Ph.D": "P H D",
    "Jr": "Junior",
    "Sr": "Senior",
    "Inc": "Incorporated",
    "Ltd": "Limited",
    "Corp": "Corporation",
    "Dept": "Department",
    "Ave": "Avenue",
    "Blvd": "Boulevard",
    "Rd": "Road",
    "Ln": "Lane",
    "Hwy": "Highway",
    "Pkwy": "Parkway",
}

MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905

# These are abbreviations only before a number. Anywhere else, most of them are words or names.
BEFORE_NUMBERS = {"No": "number", "Fig": "figure", "Vol": "volume", "pp": "pages", "ca": "circa", "Sept": "September"}
BEFORE_NUMBERS |= {month[:3]: month for month in MONTHS if month != "May"}
BEFORE_NUMBERS |= {"Apt": "apartment", "Ste": "suite", "Rm": "room", "Tel": "telephone", "Acct": "account"}
BEFORE_NUMBERS |= {"Ext": "extension", "ext": "extension", "Ref": "reference", "ref": "reference"}

STREETS = "Street|St|Avenue|Ave|Road|Rd|Boulevard|Blvd|Drive|Dr|Lane|Ln|Way|Court|Place|Terrace|Parkway|Pkwy"

# A plural noun after a number makes it an amount. The exceptions are the verbs that often follow a code.
PLURAL = (
    r" (?!(?:is|was|has|as|its|this|plus|unless|does|always|perhaps|thanks|ships|arrives|leaves|departs|includes"
    r"|contains|expires|shows|needs|remains|belongs|works|ends|starts|looks|seems|appears|goes|comes|costs|totals"
    r"|weekdays|weekends|\w+days)\b)[a-z]+[^\Wsu]s\b| (?:men|women|children|more|other)\b"
)

# After an abbreviation, one of these shows that the sentence has ended too.
OPENERS = "It|Its|The|This|That|These|Those|They|There|He|She|We|You|I|In|If|But|And|However|What|How|Would|Do|Is"

CURRENCIES = {  # one, several, and the same for hundredths
    "$": ("dollar", "dollars", "cent", "cents"),
    "€": ("euro", "euros", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "₹": ("rupee", "rupees", "paisa", "paise"),
    "¥": ("yen", "yen", "sen", "sen"),
}
UNITS = {
    "km": "kilometer",
    "m": "meter",
    "cm": "centimeter",
    "mm": "millimeter",
    "nm": "nanometer",
    "mi": "mile",
    "yd": "yard",
    "ft": "foot",
    "kg": "kilogram",
    "g": "gram",
    "mg": "milligram",
    "lb": "pound",
    "lbs": "pound",
    "oz": "ounce",
    "L": "liter",
    "ml": "milliliter",
    "mL": "milliliter",
    "tsp": "teaspoon",
    "tbsp": "tablespoon",
    "h": "hour",
    "hr": "hour",
    "hrs": "hour",
    "min": "minute",
    "mins": "minute",
    "sec": "second",
    "ms": "millisecond",
    "mph": "mile per hour",
    "kph": "kilometer per hour",
    "KB": "kilobyte",
    "kB": "kilobyte",
    "MB": "megabyte",
    "GB": "gigabyte",
    "TB": "terabyte",
    "Mbps": "megabit per second",
    "Hz": "hertz",
    "kHz": "kilohertz",
    "MHz": "megahertz",
    "GHz": "gigahertz",
    "V": "volt",
    "W": "watt",
    "kW": "kilowatt",
    "kWh": "kilowatt-hour",
    "kcal": "kilocalorie",
    "°": "degree",
    "°C": "degree Celsius",
    "°F": "degree Fahrenheit",
    "¢": "cent",
}


def any_of(words: dict[str, str]) -> str:
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
