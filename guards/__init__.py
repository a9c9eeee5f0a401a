"""An API request goes in; checked jobs or a refusal come out."""
