"""From data frames and formulas to checked arrays. All three one-call fits read their input through here."""
