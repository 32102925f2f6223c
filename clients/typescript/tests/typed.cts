// The types are there for `require` too.

import { App } from "millpond";
import { Pond } from "millpond/testing";

export const pond: Promise<Pond> = Pond.start(new App());
