"""A Django site and a Celery app in one module, whose hook and tool write to the ORM.

`python -m tests.real.django_site PORT` serves the site over WSGI. The variables say where the rest is.
"""

import os
import sys
from wsgiref.simple_server import make_server

import django
from celery import Celery
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection, models, transaction
from django.http import HttpResponse, JsonResponse, StreamingHttpResponse
from django.urls import path

from llmclient import OpenAIChat, SyncAssistant, SyncLlmClient

settings.configure(
    ALLOWED_HOSTS=["127.0.0.1"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["SITE_DATABASE"]}},
    ROOT_URLCONF=__name__,
)
django.setup()
app = Celery(broker=os.environ["SITE_BROKER"], backend=os.environ["SITE_BROKER"])


class Entry(models.Model):
    id = models.AutoField(primary_key=True)
    text = models.TextField()

    class Meta:
        app_label = "shop"


class Audit:
    def before(self, call):
        Entry.objects.create(text=f"before for {call.metadata['user']}")

    def ended(self, call, response):
        Entry.objects.create(text=f"ended with {response.finish_reason}")


def book(port: str) -> str:
    Entry.objects.create(text=f"booked {port}")
    return "Booked."


client = SyncLlmClient(OpenAIChat("test-model", base_url=os.environ["SITE_MODEL"]), hooks=[Audit()])
assistant = SyncAssistant(client, tools=[book])


@app.task(name="answer")
def answer(user, undo):
    """Returns the reply, and how many entries its transaction could see."""
    with transaction.atomic():
        reply = assistant.reply("Book a berth.", metadata={"user": user})
        seen = Entry.objects.count()
        transaction.set_rollback(undo)
    return {"reply": reply.to_dict(), "seen": seen, "process": os.getpid()}


def ask(request):
    return JsonResponse(answer(request.GET["user"], "undo" in request.GET))


def stream(request):
    def text():
        with assistant.reply_stream("Book a berth.", metadata={"user": request.GET["user"]}) as events:
            yield from events.iter_text()

    return StreamingHttpResponse(text())


urlpatterns = [path("ask", ask), path("stream", stream), path("health", lambda request: HttpResponse())]

if __name__ == "__main__":
    with connection.schema_editor() as editor:
        editor.create_model(Entry)
    make_server("127.0.0.1", int(sys.argv[1]), get_wsgi_application()).serve_forever()
