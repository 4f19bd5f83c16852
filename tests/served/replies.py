"""What a mock server says."""


def reply(content, finish="stop", model="teacher-2030", **fields):
    choice = {"message": {"role": "assistant", "content": content, **fields}, "finish_reason": finish}
    return 200, {"model": model, "choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}


def complaint(text, status=400):
    return status, {"error": {"message": text}}


def question(request):
    return request["messages"][-1]["content"]
