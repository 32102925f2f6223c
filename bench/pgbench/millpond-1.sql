-- A pgbench script: sends, receives and acks one millpond job.
select millpond.send('jobs', :body::text);
select coalesce(max(receipt), '') receipt from millpond.receive('jobs') \gset
select millpond.ack('jobs', :receipt) where :receipt::text <> '';
