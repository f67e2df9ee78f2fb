"""Running a data set through a model, into a folder that a second run resumes."""
