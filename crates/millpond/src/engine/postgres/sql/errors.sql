-- Shortens errors for storing, and finds the line that names an error's cause. The core's `cause` module describes
-- both.

create or replace function _shorten(error text) returns text language plpgsql as $$
declare
    cause_at integer;
    before text;
    after text;
begin
    if coalesce(octet_length(error), 0) <= 4096 then
        return error;
    end if;
    cause_at := strpos(error collate "C", E'\n' || _cause_of(error)) + 1;
    after := substr(error, cause_at);
    before := _keep_ends(left(error, cause_at - 1), 4096 - least(octet_length(after), 2048));
    return before || _keep_ends(after, 4096 - octet_length(before));
end $$;

-- Returns `whole` with its middle cut out, if that is needed to fit it in `most_bytes`.
create or replace function _keep_ends(whole text, most_bytes integer) returns text language plpgsql as $$
declare
    half constant integer := (most_bytes - 5) / 2;
    start text := left(whole, half);
    finish text := right(whole, half);
begin
    if octet_length(whole) <= most_bytes then
        return whole;
    end if;
    -- A character takes four bytes at most, so these loops never cut off more than they have to.
    while octet_length(start) > half loop
        start := left(start, -((octet_length(start) - half + 3) / 4));
    end loop;
    while octet_length(finish) > half loop
        finish := right(finish, -((octet_length(finish) - half + 3) / 4));
    end loop;
    return start || ' ... ' || finish;
end $$;

create or replace function _cause_of(error text) returns text language plpgsql immutable as $$
begin
    if coalesce(strpos(error, E'\n'), 0) = 0 then
        return error;
    end if;
    return (
        with lines as (
            select rtrim(line, E' \t\r') line, n, n > 1 and starts_with(line, '  File "') is_frame
            from unnest(string_to_array(error, E'\n')) with ordinality given(line, n)
        ), unindented as (
            select * from lines where left(line, 1) not in ('', ' ', E'\t')
        )
        select coalesce(
            (select line from unindented where n > (select max(n) from lines where is_frame) order by n limit 1),
            (select line from unindented
                where line like any ('{%Error:%,%error:%,%ERROR:%,%Exception:%,%panic:%}') order by n desc limit 1),
            (select line from unindented where line not like '%:' and line not like 'note: %' order by n desc limit 1),
            error));
end $$;
