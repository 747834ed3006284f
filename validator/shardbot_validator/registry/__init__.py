"""What a tree's live tables say: which ops have rules, and what each rule depends on."""
