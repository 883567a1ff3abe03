"""A payment provider's callback in Django, which credits once however often it arrives.

pip install django && python python/examples/recharge.py
"""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import django
from django.conf import settings
from django.db import connection, models, transaction
from django.http import HttpRequest, JsonResponse
from django.test import Client
from django.urls import path

import fencepost

folder = tempfile.TemporaryDirectory()
settings.configure(
    ALLOWED_HOSTS=["testserver"],
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": Path(folder.name, "shop.db"),
            "OPTIONS": {"timeout": 60},
        }
    },
    ROOT_URLCONF=__name__,
)
django.setup()


class Account(models.Model):
    cents = models.IntegerField(default=0)

    class Meta:
        app_label = "shop"


def recharge(request: HttpRequest) -> JsonResponse:
    # A real view checks the provider's signature first.
    payment = json.loads(request.body)

    def credit() -> int:
        account = Account.objects.filter(pk=payment["account"])
        account.update(cents=models.F("cents") + payment["cents"])
        return account.get().cents

    try:
        # The record of the payment commits with the credit, so no crash can fall between them.
        with transaction.atomic():
            once = fencepost.transaction.once(
                connection, "recharge", payment["id"], fingerprint=payment
            )
            outcome = once.run(credit)
    except fencepost.FingerprintMismatch:
        return JsonResponse({"error": "this payment had other details before"}, status=409)
    except (fencepost.Busy, fencepost.RetryTransaction):
        return JsonResponse({"error": "send it again"}, status=503)
    return JsonResponse({"balance": outcome.value, "replayed": outcome.replayed})


urlpatterns = [path("recharge", recharge)]


def call_back(cents: int) -> JsonResponse:
    """The provider's side."""
    payment = {"id": "payment-7", "account": 1, "cents": cents}
    try:
        return Client().post("/recharge", payment, content_type="application/json")
    finally:
        connection.close()


def main() -> None:
    # In a project, these are migrations.
    with connection.schema_editor() as editor:
        editor.create_model(Account)
        fencepost.transaction.create_tables(connection)
    account = Account.objects.create(pk=1)

    with ThreadPoolExecutor(8) as provider:
        replays = [reply.json()["replayed"] for reply in provider.map(call_back, [500] * 8)]
    credited, replayed = replays.count(False), replays.count(True)
    print(f"8 copies of one callback: {credited} credited, {replayed} replayed")
    print(f"the same payment with another amount: HTTP {call_back(900).status_code}")
    account.refresh_from_db()
    print(f"balance: {account.cents} cents")


if __name__ == "__main__":
    with folder:
        main()
