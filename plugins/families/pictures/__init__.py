"""Pictures, for the families that have a vision tower.

    a file's header -> its size -> how many placeholders stand for it       pixels.py, processors.py
    its pixels -> transformers' image processor -> the tower -> features    tower.py
    features -> the placeholders' places among the embeddings               decoder.py

any_model.py does the same for the family of last resort.
"""
