"""Random histories of a repository, played through both routes and held to what the gate promises.

`story.py` draws the deeds and knows how each PR should stand. `routes.py` runs the routes' real jobs in a random
order, interleaved, killed and run again. `github.py` is the stand-in's API without its socket and its git, so that a
history costs a fraction of a second. Only the review itself is scripted.
"""
