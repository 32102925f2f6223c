"""Tests of schedules, calendars and schemas in ChronoQueue's API."""

import json

from tests.chronoqueue.harness import Case, message
from tests.servers import eventually

EVERY_DAY = {"rules": [{"daily": {}, "executionTimes": [{"hour": 9}]}], "timezone": "Asia/Tokyo"}
ORDER = {"type": "object", "required": ["id"], "properties": {"id": {"type": "integer"}}}


def day(date):
    return f"{date}T00:00:00Z"


class Catalog(Case):
    def schedule(self, **metadata):
        metadata = {"queue_name": self.name, "payload": {"data": {"n": 1}}, **metadata}
        self.call("CreateSchedule", schedule={"schedule_id": self.name, "metadata": metadata})

    def on_schedule(self, rpc, **fields):
        return self.call(rpc, schedule_id=self.name, **fields)

    def shown(self):
        """Returns the metadata that GetSchedule shows for this test's schedule."""
        return self.on_schedule("GetSchedule")["schedule"]["metadata"]

    def runs(self, *rules, count=3, **calendar):
        """Returns a calendar's first runs as short text, without the year 2080 or a time of 00:00.

        Rules start on Monday 1 January 2080, unless they set `valid_from`.
        """
        calendar["rules"] = [{"valid_from": day("2080-01-01"), **rule} for rule in rules]
        reply = self.call("PreviewCalendarSchedule", calendar_schedule=calendar, count=count)
        times = (
            time.removeprefix("2080-").removesuffix(":00Z") for time in reply["executionTimes"]
        )
        return " ".join(time.removesuffix("T00:00") for time in times)

    def test_a_schedule_posts_until_it_has_had_its_messages(self):
        self.create()
        limit = {"has_max_messages": True, "max_messages": 2}
        self.schedule(cron_schedule="* * * * * *", priority=4, lease_duration="77s", **limit)
        first = eventually(self.get)
        job = eventually(self.get)
        payload = {"data": {"n": 1}, "contentType": "application/json"}
        self.assertHas(
            job["message"]["metadata"], payload=payload, priority="4", leaseDuration="77s"
        )
        sent = self.ids([first["message"], job["message"]])
        self.assertHas(self.shown(), state="PAUSED", messageIds=sent, nextRun=None)
        self.ack(first)
        self.ack(job)
        self.on_schedule("ResumeSchedule")
        eventually(lambda: len(self.peek()) == 2)
        second = self.peek()[1:]
        history = self.on_schedule("GetScheduleHistory")["scheduleHistory"]["messages"]
        self.assertEqual(history[:1], second)
        self.assertHas(history[2]["metadata"], payload=payload, state="COMPLETED")
        self.assertEqual(
            self.on_schedule("GetScheduleHistory", limit=1)["scheduleHistory"]["messages"], second
        )
        self.call("DeleteQueue", name=self.name)
        self.refused("NOT_FOUND", "schedule not found", self.shown)

    def test_a_schedule_from_chronoqueues_command_line_goes_on(self):
        self.create()
        self.schedule(cron_schedule="* * * * * *", has_max_messages=True, max_messages=1)
        eventually(self.get)
        self.assertHas(self.shown(), state=None, hasMaxMessages=True, maxMessages="1")
        eventually(self.get)

    def test_cron_lines_mean_what_they_do_in_chronoqueue(self):
        self.create()
        for cron, ours in ("0 0 */2 * 1", "0 0 1-31/2 * 1"), ("0 0 ? * 1", "0 0 * * 1"):
            self.schedule(cron_schedule=cron)
            self.assertHas(self.shown(), cronSchedule=cron)
            self.assertHas(self.server.call("GET", f"/api/schedules/{self.name}"), cron=ours)
            self.on_schedule("DeleteSchedule")

    def test_data_that_costs_too_much_to_check_is_an_invalid_argument(self):
        self.on_schema("RegisterSchema", content='{"type":"string","format":"regex"}')
        self.create(schema_id=self.name)
        text = "a" * 100_000
        refusal = ("INVALID_ARGUMENT", "too much work")
        self.refused(*refusal, self.post, "m", payload={"data": {"value": text}})
        self.refused(*refusal, self.on_schema, "ValidatePayload", payload=json.dumps(text))

    def test_a_schedule_is_kept_as_it_was_written(self):
        self.refused("NOT_FOUND", "queue not found", self.schedule, cron_schedule="@daily")
        self.create()
        for expected_text, bad in ("cron", "61 * * * *"), ("time zone", "CRON_TZ=Mars 0 9 * * *"):
            self.refused("INVALID_ARGUMENT", expected_text, self.schedule, cron_schedule=bad)
        self.refused("INVALID_ARGUMENT", "cron_schedule", self.schedule)
        for timing in (
            {"calendarSchedule": EVERY_DAY},
            {"cronSchedule": "CRON_TZ=Asia/Tokyo 0 9 * * *"},
            {"cronSchedule": "0 9 * * *", "timezone": "Asia/Tokyo"},
        ):
            self.schedule(**timing)
            self.refused("ALREADY_EXISTS", "already exists", self.schedule, **timing)
            self.refused("FAILED_PRECONDITION", "PAUSED", self.on_schedule, "ResumeSchedule")
            self.on_schedule("PauseSchedule")
            self.restart()
            self.assertHas(self.shown(), state="PAUSED", nextRun=None)
            self.on_schedule("ResumeSchedule")
            [listed] = self.call("ListSchedules", prefix=self.name)["schedules"]
            self.assertHas(listed["metadata"], state=None, queueName=self.name, **timing)
            self.assertEqual([run[10:] for run in listed["metadata"]["nextRuns"]], [day("")] * 10)
            self.on_schedule("DeleteSchedule")
        self.refused("NOT_FOUND", "schedule not found", self.on_schedule, "DeleteSchedule")

    def test_each_kind_of_rule_names_its_days(self):
        def monthly(kind, value=0, **more):
            return {"monthly": {"day_type": kind, "day_value": value, **more}}

        alternate = {"days_of_week": [1, 7], "week_interval": 2}
        for expected, rule in {
            "01-02 01-05 01-08": {"daily": {"day_interval": 3, "start_date": day("2079-12-27")}},
            "01-01 01-11 01-16": {"daily": {"day_interval": 5, "weekdays_only": True}},
            "01-01 01-02": {"daily": {}, "valid_until": day("2080-01-02")},
            "01-08 01-14 01-22": {"weekly": {**alternate, "start_week": day("2079-12-28")}},
            "01-07 01-15 01-21": {"weekly": alternate, "valid_from": day("2080-01-03")},
            "01-01 01-02 01-03": {"weekly": {}},
            "01-31 03-31 05-31": monthly("DAY_OF_MONTH", 31),
            "03-11 06-10 2081-03-10": monthly("WEEKDAY_OF_MONTH", 1, occurrence=2, months=[3, 6]),
            "01-26 02-23 03-29": monthly("LAST_WEEKDAY", 5),
            "01-31 02-29 03-31": monthly("LAST_DAY"),
            "02-29 2084-02-29 2088-02-29": {"yearly": {"month": 2, "day": 29}},
            "02-29 2081-02-28 2082-02-28": {
                "yearly": {"month": 2, "day": 29, "adjust_for_leap_year": True}
            },
            "01-05T09:00 01-08T09:00 01-09T09:00": {
                "business_days": {},
                "valid_from": day("2080-01-05"),
            },
        }.items():
            self.assertEqual(self.runs(rule), expected)

    def test_holidays_exceptions_and_zones_move_the_runs(self):
        holidays = [
            {"date": day("2001-04-01"), "recurring_yearly": True},
            {"date": day("2080-04-02")},
            {"rule": {"fixed": {"month": 4, "day": 4}}},
            {"rule": {"easter_offset": {"days_offset": -2}}},  # 5 April
            {"rule": {"relative": {"month": 4, "weekday": 1, "occurrence": 2}}},
        ]
        business = {"calendar_id": "c", "holidays": holidays, "weekend_days": [7]}
        rule = {"business_days": {"business_calendar_id": "c"}, "valid_from": day("2080-04-01")}
        self.assertEqual(
            self.runs(rule, business_calendar=business), "04-03T09:00 04-06T09:00 04-09T09:00"
        )
        exceptions = [
            {"date": day("2080-01-01")},
            {
                "date": day("2080-01-08"),
                "type": "RESCHEDULE",
                "reschedule_to": "2080-01-09T15:00:00Z",
            },
            {
                "date": day("2080-01-03"),
                "type": "EXTRA",
                "extra_times": [{"hour": 12, "minute": 30}],
            },
        ]
        mondays = {"weekly": {"days_of_week": [1]}, "execution_times": [{"hour": 10}]}
        runs = self.runs(mondays, exceptions=exceptions, timezone="Asia/Tokyo")
        self.assertEqual(runs, "01-03T03:30 01-10T01:00 01-15T01:00")
        self.assertEqual([len(self.runs(mondays, count=n).split()) for n in (0, 500)], [10, 100])

    def test_a_bad_calendar_is_explained(self):
        self.assertEqual(
            self.call("ValidateCalendarSchedule", calendar_schedule=EVERY_DAY), {"valid": True}
        )
        for expected_text, rule in {
            "custom": {"custom": {}},
            "days_of_week": {"weekly": {"days_of_week": [0]}},
            "hour": {"daily": {}, "execution_times": [{"hour": 24}]},
            "business_calendar_id": {"business_days": {"business_calendar_id": "x"}},
            "feb 30": {"yearly": {"month": 2, "day": 30}},
        }.items():
            reply = self.call(
                "ValidateCalendarSchedule", calendar_schedule={"rules": [{"daily": {}}, rule]}
            )
            self.assertRegex(reply["errorMessage"], rf"rules\[1\].*{expected_text}")
            self.assertEqual((reply.get("valid"), len(reply["validationIssues"])), (None, 1))
            self.refused("INVALID_ARGUMENT", expected_text, self.runs, rule)
        self.refused("INVALID_ARGUMENT", "at least one rule", self.runs)

    def on_schema(self, rpc, **fields):
        return self.call(rpc, schema_id=self.name, **fields)

    def test_schemas_have_versions_that_deleting_makes_inactive(self):
        given = {
            "content": f"\n{json.dumps(ORDER, indent=1)}\n",
            "name": "Or\nder",
            "metadata": {"a": "b"},
        }
        self.assertEqual(
            [self.on_schema("RegisterSchema", **given)["version"] for _ in range(3)], [1, 2, 3]
        )
        for bad in "{", "[]", "{}", '{"type":7}':
            self.refused("INVALID_ARGUMENT", "", self.on_schema, "RegisterSchema", content=bad)
        self.assertEqual(self.on_schema("DeleteSchema", version=3)["versionsDeleted"], 1)
        self.restart()
        self.assertHas(self.on_schema("GetSchema")["schema"], version=2, isActive=True, **given)
        self.assertHas(self.on_schema("GetSchema", version=3)["schema"], isActive=None, **given)
        self.refused("NOT_FOUND", "schema not found", self.on_schema, "GetSchema", version=4)
        [listed] = self.call("ListSchemas", prefix=self.name, active_only=True)["schemas"]
        self.assertHas(listed, latestVersion=2, versionCount=3, name="Or\nder", isActive=True)
        self.assertEqual(self.on_schema("DeleteSchema")["versionsDeleted"], 2)
        self.assertEqual(self.call("ListSchemas", prefix=self.name, active_only=True), {})

        self.server.call("DELETE", f"/api/schemas/{self.name}")
        self.server.call("PUT", f"/api/schemas/{self.name}", ORDER)
        self.assertHas(
            self.on_schema("GetSchema")["schema"], content=json.dumps(ORDER), isActive=True
        )

    def test_data_is_checked_against_the_payloads_schema_or_else_the_queues(self):
        def errors(payload):
            errors = self.on_schema("ValidatePayload", payload=payload).get("errors", [])
            return sorted((error["field"], error["errorCode"]) for error in errors)

        self.assertEqual(errors("{}"), [("schema_id", "SCHEMA_NOT_FOUND")])
        # The next two schemas use JSON Schema drafts 4 and 7. Neither is valid in the latest draft.
        positive = {"type": "number", "minimum": 0, "exclusiveMinimum": True}
        self.on_schema("RegisterSchema", content=json.dumps(positive))
        pair = {"properties": {"pair": {"items": [{"enum": [1]}, {"const": 2}]}}}
        self.on_schema("RegisterSchema", content=json.dumps(ORDER | pair))
        self.assertEqual(
            errors('{"pair":[1,3]}'),
            [("(root)", "REQUIRED_FIELD_MISSING"), ("pair.1", "ENUM_VALUE_INVALID")],
        )
        self.assertEqual(errors("{"), [("(root)", "INVALID_FORMAT")])
        self.assertHas(
            self.on_schema("ValidatePayload", payload='{"id":1}'), valid=True, schemaVersion=2
        )

        self.create(schema_id=self.name)
        self.post("plain", {"id": 1})
        self.post("wrapped", {"value": {"id": 1}})
        self.refused("INVALID_ARGUMENT", '"id" is a required', self.post, "m")
        own = {"schema_id": self.name, "schema_version": 1}
        self.post("own", payload={"data": {"value": 1}, **own})
        self.refused(
            "INVALID_ARGUMENT", "@1", self.post, "m", payload={"data": {"value": 0}, **own}
        )
        self.refused(
            "INVALID_ARGUMENT", "schema not found", self.post, "m", payload={"schema_id": "x"}
        )
        reply = self.on_queue("PostMessagesBulk", messages=[message("m")], transaction_mode=1)
        self.assertEqual(
            (reply.get("success"), reply["results"][0]["errorCode"]), (None, "SCHEMA_MISMATCH")
        )
        self.assertEqual(self.counts(), {"PENDING": 3})
        self.name += "-strict"
        self.create(schema_required=True)
        self.refused("INVALID_ARGUMENT", "schema_required", self.post, "m")
