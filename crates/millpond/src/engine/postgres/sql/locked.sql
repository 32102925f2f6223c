-- Settling a batch of which open transactions have locked some jobs, so that a locked row affects only its own job.
--
-- The other jobs are settled at once, and the broker tries the locked ones again. But an extension cannot wait, or its
-- lease would run out. So it is *postponed*: stored beside the row, and applied before anybody next judges that lease.
-- A settlement that is tried again extends its lease too, or the job could run again as soon as the lock is gone.

-- Postpones the extension of a locked message's lease, and returns when the lease now ends. Returns null if the lease is
-- over or nearly so, since the transaction that has the lock may then be the one that ends it. With `only_if_due`, it
-- also leaves a lease alone until half of it has passed.
create or replace function _postpone_extension(q queues, m messages, length bigint, progress text,
    only_if_due boolean default false) returns bigint language plpgsql as $$
declare
    now bigint := _now();
    latest postponed_extensions;
begin
    select * into latest from postponed_extensions
    where queue_id = q.id and identity = m.identity and token = m.token order by ticket desc limit 1;
    if found then
        m.at := latest.at;
        m.lease_length := latest.lease_length;
    end if;
    if m.at <= now + 100 or (only_if_due and m.at > now + coalesce(m.lease_length, 0) / 2) then
        return null;
    end if;
    length := _limit(length, m.lease_length);
    insert into postponed_extensions
    values (q.id, m.identity, nextval('tickets'), m.token, greatest(m.at, _extended_end(q, m, now, length)), length,
        nullif(progress, 'null'))
    returning at into m.at;
    perform _note_change(q.id);
    return m.at;
end $$;

-- Applies a queue's postponed extensions, or those of the messages `only_of`, unless their rows are still locked. It
-- drops those whose leases have ended, and returns how many it has applied or dropped.
create or replace function _apply_postponed_extensions(q queues, only_of uuid[] default null) returns integer
language plpgsql as $$
declare
    lease record;
    job record;
    extension postponed_extensions;
    handled integer := 0;
begin
    for lease in
        select distinct identity, token from postponed_extensions
        where queue_id = q.id and coalesce(identity = any(only_of), true)
    loop
        select ctid into job from messages
        where identity = lease.identity and queue_id = q.id and token = lease.token for update skip locked;
        continue when not found and exists (
            select from messages where identity = lease.identity and queue_id = q.id and token = lease.token);
        for extension in
            with taken as (
                delete from postponed_extensions where ctid = any(array(
                    select ctid from postponed_extensions
                    where queue_id = q.id and identity = lease.identity and token = lease.token for update skip locked))
                returning *
            )
            select * from taken order by ticket
        loop
            -- A postponed extension never shortens a lease. The transaction that had the lock may have extended it
            -- further, and an earlier end could lie below the queue's floor, where no scan would find it.
            update messages set extensions = extensions + 1, lease_length = extension.lease_length, first_end = null,
                at = greatest(at, extension.at), progress = coalesce(extension.progress, progress)
            where ctid = job.ctid returning ctid into job;
            handled := handled + 1;
        end loop;
    end loop;
    return handled;
end $$;

-- Returns whether another transaction has locked a job's row in `members`, as it may to adopt a late member.
create or replace function _is_member_locked(extra jsonb) returns boolean language plpgsql as $$
begin
    perform from members where name = extra ->> 'bundle' and position = (extra -> 'position')::bigint for update skip locked;
    return not found and exists (
        select from members where name = extra ->> 'bundle' and position = (extra -> 'position')::bigint);
end $$;

-- Settles as `_call_settle` does, but waits for no job's lock. The outcome of a claim that has to be tried again is
-- `locked`.
create or replace function _call_settle_around_locks(lock_timeout_ms integer, queue text, claims text[], are_ids boolean,
    action text, length bigint, error text, is_dead boolean, is_late boolean, texts text[],
    out outcomes text[], out wakes boolean, out ages bigint[], out remaining bigint[]) language plpgsql as $$
declare
    q queues := _queue(queue);
    lacks_gate boolean := false;
    claim record;
    ends_at bigint;
    -- The positions of the claims whose rows this call has locked, or that have none.
    free integer[] := '{}'::integer[];
    settled record;
begin
    perform _set_lock_timeout(lock_timeout_ms), _begin();
    if not are_ids then
        perform _check_receipts(claims, 60);
    end if;
    if is_late and action = 'extend' then
        begin
            perform _take_gate_to_resume(q, claims, true);
        exception when lock_not_available then
            lacks_gate := true;
        end;
    end if;
    outcomes := array_fill('locked'::text, array[cardinality(claims)]);
    ages := array_fill(null::bigint, array[cardinality(claims)]);
    remaining := ages;
    for claim in
        select n::integer, given.claim as text, seen.m, locked.ctid is null and (seen.m).state is not null is_locked
        from unnest(claims) with ordinality given(claim, n) left join lateral (
            select m from messages m where identity = _claimed_identity(given.claim, are_ids) and queue_id = q.id offset 0
        ) seen on true left join lateral (
            select ctid from messages where identity = (seen.m).identity and queue_id = q.id
                and (state = 'leased' or not lacks_gate) for update skip locked
        ) locked on true
    loop
        if not claim.is_locked and action <> 'extend' and (claim.m).extra ? 'position' then
            claim.is_locked := _is_member_locked((claim.m).extra);
        end if;
        if not claim.is_locked then
            free := free || claim.n;
        elsif (claim.m).state <> 'leased' or not (are_ids or (claim.m).token = _from_hex(substr(claim.text, 33, 16))) then
            continue;
        elsif action <> 'extend' then
            perform _postpone_extension(q, claim.m, null, null, only_if_due => true);
        else
            ends_at := _postpone_extension(q, claim.m, length, texts[claim.n]);
            continue when ends_at is null;
            outcomes[claim.n] := 'ok';
            remaining[claim.n] := case when ends_at = _never() then -1 else greatest(ends_at - _now(), 0) end;
        end if;
    end loop;

    settled := _call_settle(lock_timeout_ms, queue, array(select claims[n] from unnest(free) n), are_ids, action, length,
        error, is_dead, is_late, case when texts is not null then array(select texts[n] from unnest(free) n) end);
    wakes := settled.wakes;
    for i in 1..cardinality(free) loop
        outcomes[free[i]] := settled.outcomes[i];
        ages[free[i]] := settled.ages[i];
        remaining[free[i]] := settled.remaining[i];
    end loop;
    if settled.ages is null then
        ages := null;
    end if;
end $$;
