// Trains a Unity or .NET game's agents through `rl-client bridge`. Copy this file into your project.
// It needs C# 7.3 and .NET Standard 2.1, and nothing else. See docs/engines.md. Licence: Apache-2.0.
//
//     var bridge = Bridge.Start("rl-client", "--server", link);
//     var policy = bridge.Join("Box(-1, 1, (4,))", "Discrete(2)");
//     var episode = policy.NewEpisode();
//
//     episode.Observe(observation);                // In each frame.
//     bridge.Step(TimeSpan.FromMilliseconds(5));
//     if (episode.HasNewAction) Move(episode.Action.Int);
//     episode.Reward(1);
//
// Use a bridge and its episodes from one thread. Only Step waits, and never past its timeout.

using System;
using System.Collections;
using System.Collections.Generic;
using System.Diagnostics;
using System.Globalization;
using System.IO;
using System.Linq;
using System.Net;
using System.Net.Sockets;
using System.Text;
using System.Threading;

namespace RlClient
{
    /// <summary>The bridge has refused something, or has stopped.</summary>
    public sealed class BridgeException : Exception
    {
        public BridgeException(string message) : base(message) { }
    }

    /// <summary>A game's connection to the bridge.</summary>
    public sealed class Bridge : IDisposable
    {
        readonly Channel channel;
        readonly Queue<Policy> joining = new Queue<Policy>();
        readonly List<Episode> unsent = new List<Episode>();
        readonly Dictionary<Episode, Entry> sent = new Dictionary<Episode, Entry>();
        readonly List<string> problems = new List<string>();
        Dictionary<string, object> extras = new Dictionary<string, object>(), sentExtras;
        long episodes;
        bool awaitsAnswer;
        Policy awaitedPolicy;
        internal long StepNumber = 1;

        Bridge(Channel channel) { this.channel = channel; }

        /// <summary>Starts a bridge for this game alone. It ends after the game does.</summary>
        /// <param name="program">The path of rl-client or rl-client.exe.</param>
        /// <param name="flags">Flags of `rl-client bridge`, such as "--server" and the link.</param>
        public static Bridge Start(string program, params string[] flags) =>
            new Bridge(Channel.ToProcess(program, new[] { "bridge", "--stdio" }.Concat(flags).ToArray()));

        /// <summary>Connects to a bridge on this machine. It goes on trying until one is listening.</summary>
        public static Bridge Connect(int port = 11009) => new Bridge(Channel.ToPort(port));

        /// <summary>Why the bridge has stopped, or null while it runs.</summary>
        public string Error { get; private set; }

        /// <summary>The answer to the last RequestStatus, by policy, or null until there is one.</summary>
        public Value Status { get; private set; }

        /// <summary>Asks for a policy. Episodes may start at once. No episode gets an action until it is ready.</summary>
        /// <param name="observationSpace">As Gymnasium prints it. Null takes the server's or the file's.</param>
        /// <param name="actionSpace">Likewise.</param>
        /// <param name="name">Each name is a separate model. Null is the bridge's --policy.</param>
        public Policy Join(string observationSpace = null, string actionSpace = null, string name = null)
        {
            var hello = new Dictionary<string, object>
            {
                ["observation_space"] = observationSpace, ["action_space"] = actionSpace, ["policy"] = name,
            };
            var policy = new Policy(this, name, Json.Write(new Dictionary<string, object> { ["hello"] = hello }));
            joining.Enqueue(policy);
            return policy;
        }

        /// <summary>Makes a coming Step fill in Status.</summary>
        public void RequestStatus() => extras["status"] = true;

        /// <summary>Changes a cap to a rate such as "256kbit". Null lifts it.</summary>
        public void SetMaxUpload(string rate) => extras["max_upload"] = rate ?? "none";

        public void SetMaxDownload(string rate) => extras["max_download"] = rate ?? "none";

        /// <summary>Returns the oldest warning that a started bridge has printed, or null if none is left.</summary>
        public string NextWarning() => channel.NextWarning();

        /// <summary>
        /// Sends what the episodes have been told, and waits for their actions. All of them act in one batch.
        /// If the time runs out it returns false, and a later Step brings the actions. No reward or end is lost.
        /// It throws if the bridge refuses something, after it has got the other episodes their actions.
        /// It also throws, once, if the bridge stops.
        /// </summary>
        public bool Step(TimeSpan timeout)
        {
            StepNumber++;
            bool isComplete = Exchange(timeout == Timeout.InfiniteTimeSpan ? TimeSpan.MaxValue : timeout);
            if (problems.Count == 0) return isComplete;
            string message = string.Join("\n", problems);
            problems.Clear();
            throw new BridgeException(message);
        }

        /// <summary>Sends what is left, without waiting, and leaves. That abandons the open episodes.</summary>
        public void Dispose()
        {
            if (Error == null && joining.Count == 0)
                for (string line; (line = TakeUnsent()) != null;) channel.Send(line);
            Error = Error ?? "the bridge was disposed";
            channel.Close();
        }

        internal string NewId() => (++episodes).ToString(CultureInfo.InvariantCulture);

        internal void NoteUnsent(Episode episode) => unsent.Add(episode);

        bool Exchange(TimeSpan timeout)
        {
            var clock = Stopwatch.StartNew();
            while (Error == null)
            {
                if (!awaitsAnswer && !SendNextLine()) return true;
                string line;
                try { line = channel.Receive(timeout - clock.Elapsed); }
                catch (BridgeException stopped) { problems.Add(Error = stopped.Message); break; }
                if (line == null) break;
                awaitsAnswer = false;
                var answer = Json.Read(line);
                if (answer["error"] != null) problems.Add(answer["error"].Text);
                if (awaitedPolicy != null) TakeWelcome(answer); else TakeActions(answer);
            }
            return false;
        }

        bool SendNextLine()
        {
            awaitedPolicy = joining.Count > 0 ? joining.Dequeue() : null;
            string line = awaitedPolicy != null ? awaitedPolicy.Hello : TakeUnsent();
            if (line != null) channel.Send(line);
            return awaitsAnswer = line != null;
        }

        string TakeUnsent()
        {
            sent.Clear();
            var agents = new Dictionary<string, object>();
            foreach (var episode in unsent)
            {
                if (sent.ContainsKey(episode) || !episode.TryTakeEntry(out var entry)) continue;
                sent[episode] = entry;
                agents[episode.Id] = episode.Fields(entry);
            }
            unsent.RemoveAll(episode => !episode.HasEntries);
            if (agents.Count == 0 && extras.Count == 0) return null;
            var line = Json.Write(new Dictionary<string, object>(extras) { ["agents"] = agents });
            sentExtras = extras;
            extras = new Dictionary<string, object>();
            return line;
        }

        void TakeWelcome(Value answer)
        {
            awaitedPolicy.Error = answer["error"]?.Text;
            awaitedPolicy.IsReady = awaitedPolicy.Error == null;
        }

        void TakeActions(Value answer)
        {
            if (answer["error"] != null)
            {
                // The bridge has done nothing with the line, so all of it goes again, except the part at fault.
                string refused = answer["agent"]?.Text;
                bool blamesAll = refused == null && sentExtras.Count == 0;
                foreach (var pair in sent) pair.Key.PutBack(pair.Value, blamesAll || pair.Key.Id == refused);
                unsent.InsertRange(0, sent.Keys);
                if (refused != null) foreach (var pair in sentExtras) extras.TryAdd(pair.Key, pair.Value);
                return;
            }
            foreach (var pair in sent)
                pair.Key.TakeAnswer(pair.Value, answer["actions"][pair.Key.Id], answer["parameters"]?[pair.Key.Id]);
            Status = answer["status"] ?? Status;
        }
    }

    /// <summary>One model that the game plays and trains.</summary>
    public sealed class Policy
    {
        internal readonly Bridge Bridge;
        internal readonly string Name, Hello;

        internal Policy(Bridge bridge, string name, string hello) { Bridge = bridge; Name = name; Hello = hello; }

        /// <summary>Whether the bridge has the model. A new one takes some seconds to build.</summary>
        public bool IsReady { get; internal set; }

        /// <summary>Why it was refused, or null. Its episodes then get no actions.</summary>
        public string Error { get; internal set; }

        /// <summary>Starts an episode for one agent.</summary>
        /// <param name="training">False makes it an evaluation.</param>
        /// <param name="explore">False takes the likeliest actions, in an evaluation. Null leaves it to the bridge.</param>
        public Episode NewEpisode(bool training = true, bool? explore = null) => new Episode(
            this, new Dictionary<string, object> { ["training"] = training ? (bool?)null : false, ["explore"] = explore });
    }

    /// <summary>One agent's play, from a reset to its end. Its calls take effect in the next Step.</summary>
    public sealed class Episode
    {
        readonly Policy policy;
        readonly Dictionary<string, object> opening;
        readonly LinkedList<Entry> entries = new LinkedList<Entry>();
        long actionStep;
        bool hasEnded, isRefused;
        internal readonly string Id;

        internal Episode(Policy policy, Dictionary<string, object> opening)
        {
            this.policy = policy;
            this.opening = opening;
            Id = policy.Bridge.NewId();
            NextEntry();
        }

        /// <summary>Whether the bridge has opened it, so that Parameters are known.</summary>
        public bool IsOpen { get; private set; }

        /// <summary>What the server's curriculum asks of this episode, or null without one.</summary>
        public Value Parameters { get; private set; }

        /// <summary>The latest action, or null before the first.</summary>
        public Value Action { get; private set; }

        /// <summary>Whether the last Step brought Action. The learner takes it that the game carries it out.</summary>
        public bool HasNewAction => actionStep == policy.Bridge.StepNumber;

        /// <summary>Asks for an action. The values are copied, and replace any that are not sent yet.</summary>
        /// <param name="observation">
        /// A number, an array or list, an ImageFile, or a dictionary or array of those. A byte[] is sent as raw bytes.
        /// </param>
        /// <param name="mask">True for each legal choice.</param>
        public void Observe(object observation, object mask = null)
        {
            Json.Raw seen = Json.Copy(observation ?? throw new ArgumentNullException(nameof(observation)));
            Json.Raw legal = Json.Copy(mask is byte[] bytes ? bytes.Select(each => (int)each) : mask);
            var entry = NextEntry();
            entry.Observation = seen;
            entry.Mask = legal;
        }

        /// <summary>Records what a person or a script chose, for the policy to imitate.</summary>
        public void Record(object observation, object action, object mask = null)
        {
            Json.Raw chosen = Json.Copy(action ?? throw new ArgumentNullException(nameof(action)));
            Observe(observation, mask);
            NextEntry().Action = chosen;
        }

        /// <summary>Adds to the reward for the last action.</summary>
        public void Reward(double value) => NextEntry().Reward += value;

        /// <summary>Starts an episode for the other side, played by the newest or a past version.</summary>
        public Episode Opponent() => Beside("opponent_of");

        /// <summary>Starts an episode on this one's side.</summary>
        public Episode Teammate() => Beside("teammate_of");

        /// <param name="lastObservation">Needed only if truncated.</param>
        /// <param name="truncated">True if a time limit stopped the game.</param>
        /// <param name="metrics">The game's own numbers, such as a score.</param>
        /// <param name="result">In self-play, "win", "loss" or "draw".</param>
        public void End(object lastObservation = null, bool truncated = false,
                        IDictionary<string, double> metrics = null, string result = null)
        {
            Close(Json.Copy(lastObservation), new Dictionary<string, object>
            {
                ["done"] = true, ["truncated"] = truncated, ["metrics"] = Json.Copy(metrics), ["result"] = result,
            });
        }

        /// <summary>Leaves the episode without reporting a return. Its steps are still trained on.</summary>
        public void Abandon()
        {
            if (!hasEnded) Close(null, Abandoning());
        }

        internal bool HasEntries => entries.Count > 0;

        bool IsDiscarded => isRefused || policy.Error != null || policy.Bridge.Error != null;

        internal bool TryTakeEntry(out Entry entry)
        {
            if (IsDiscarded) entries.Clear();
            entry = entries.First?.Value;
            if (entry != null) entries.RemoveFirst();
            return entry != null;
        }

        internal Dictionary<string, object> Fields(Entry entry)
        {
            var fields = entry.Ending == null ? new Dictionary<string, object>() : new Dictionary<string, object>(entry.Ending);
            fields["observation"] = entry.Observation;
            fields["mask"] = entry.Mask;
            fields["action"] = entry.Action;
            if (entry.Reward != 0) fields["reward"] = entry.Reward;
            if (IsOpen) return fields;
            fields["policy"] = policy.Name;
            foreach (var pair in opening) fields[pair.Key] = pair.Value;
            return fields;
        }

        internal void PutBack(Entry entry, bool wasRefused)
        {
            if (wasRefused)
            {
                // Its reward stands, unless that was the fault. If nothing is left to drop, the episode is over.
                bool isRewardValid = Math.Abs(entry.Reward) <= 1e30;
                isRefused = isRewardValid && entry.Observation == null && entry.Ending == null;
                isRefused |= entry.Ending != null && entry.Ending.ContainsKey("abandon") && isRewardValid;
                entry = new Entry { Reward = isRewardValid ? entry.Reward : 0, Ending = entry.Ending == null ? null : Abandoning() };
            }
            entries.AddFirst(entry);
        }

        internal void TakeAnswer(Entry asked, Value action, Value parameters)
        {
            IsOpen = true;
            Parameters = parameters ?? Parameters;
            if (action == null) return;
            var newer = entries.First?.Value;
            if (newer?.Observation != null && newer.Action == null && newer.Ending == null)
            {
                // The action has come late. It is this step's, unless the legal choices have changed meanwhile.
                if (newer.Mask?.Text != asked.Mask?.Text) return;
                newer.Observation = newer.Mask = null;
            }
            Action = action;
            actionStep = policy.Bridge.StepNumber;
        }

        static Dictionary<string, object> Abandoning() => new Dictionary<string, object> { ["abandon"] = true };

        Episode Beside(string field)
        {
            NextEntry();
            return new Episode(policy, new Dictionary<string, object> { [field] = Id });
        }

        void Close(Json.Raw lastObservation, Dictionary<string, object> ending)
        {
            var entry = NextEntry();
            entry.Observation = lastObservation;
            entry.Mask = null;
            entry.Ending = ending;
            hasEnded = true;
        }

        // Calls are merged into one entry. Only a recorded step must keep an entry to itself.
        Entry NextEntry()
        {
            if (hasEnded) throw new InvalidOperationException("This episode has ended. Start another with NewEpisode.");
            if (IsDiscarded) return new Entry();
            if (entries.Count == 0) policy.Bridge.NoteUnsent(this);
            if (entries.Count == 0 || entries.Last.Value.Action != null) entries.AddLast(new Entry());
            return entries.Last.Value;
        }
    }

    /// <summary>The bytes of a PNG, JPEG or BMP file, as an observation or a part of one.</summary>
    public sealed class ImageFile
    {
        internal readonly byte[] Bytes;

        public ImageFile(byte[] bytes) { Bytes = bytes; }
    }

    /// <summary>An action, a parameter or a status: a number, some text, a list or an object.</summary>
    public sealed class Value
    {
        readonly object content;

        internal Value(object content) { this.content = content; }

        public double Double => As<double>("a number");
        public float Float => (float)Double;
        public int Int => checked((int)Double);
        public bool Bool => content is double number ? number != 0 : As<bool>("true or false");
        public string Text => As<string>("text");
        public int Count => As<List<Value>>("a list").Count;
        public IEnumerable<string> Keys => As<Dictionary<string, Value>>("an object").Keys;

        /// <summary>All of its numbers, row by row.</summary>
        public float[] Floats => Leaves().Select(each => each.Float).ToArray();
        public int[] Ints => Leaves().Select(each => each.Int).ToArray();

        public Value this[int index] => As<List<Value>>("a list")[index];

        /// <summary>Null if it has no such key, or a null there.</summary>
        public Value this[string key] => As<Dictionary<string, Value>>("an object").TryGetValue(key, out var x) ? x : null;

        public override string ToString() => Json.Write(content);

        IEnumerable<Value> Leaves() => content is List<Value> list ? list.SelectMany(each => each.Leaves()) : new[] { this };

        T As<T>(string kind) => content is T typed ? typed : throw new InvalidCastException($"{this} is not {kind}.");
    }

    // What one line says of one episode.
    sealed class Entry
    {
        public double Reward;
        public Json.Raw Observation, Mask, Action;
        public Dictionary<string, object> Ending;
    }

    // Exchanges lines on a thread of its own, since starting a process or writing to it can block.
    sealed class Channel
    {
        const int MaxWarnings = 100, RetryMs = 200, LastMessageMs = 2000;
        static readonly int TimerTickMs = Path.DirectorySeparatorChar == '\\' ? 16 : 1;

        readonly object gate = new object();
        readonly Queue<string> warnings = new Queue<string>();
        readonly Queue<string> requests = new Queue<string>();
        string answer, problem;
        bool isClosed;

        public static Channel ToProcess(string program, string[] arguments) => Run(channel =>
        {
            var start = new ProcessStartInfo(program, string.Join(" ", arguments.Select(Quoted)))
            {
                UseShellExecute = false, CreateNoWindow = true, StandardErrorEncoding = Encoding.UTF8,
                RedirectStandardInput = true, RedirectStandardOutput = true, RedirectStandardError = true,
            };
            using (var process = Process.Start(start))
            {
                var listener = new Thread(() => channel.KeepWarnings(process.StandardError)) { IsBackground = true };
                listener.Start();
                try { channel.Exchange(process.StandardOutput.BaseStream, process.StandardInput.BaseStream); }
                finally { listener.Join(LastMessageMs); }
            }
        });

        public static Channel ToPort(int port) => Run(channel =>
        {
            while (!channel.IsClosed)
            {
                using (var socket = new TcpClient(AddressFamily.InterNetwork) { NoDelay = true })
                {
                    try { socket.Connect(IPAddress.Loopback, port); }
                    catch (SocketException) { Thread.Sleep(RetryMs); continue; }
                    channel.Exchange(socket.GetStream(), socket.GetStream());
                }
            }
        });

        bool IsClosed { get { lock (gate) return isClosed; } }

        public void Send(string line) => Change(() => requests.Enqueue(line));

        public void Close() => Change(() => isClosed = true);

        public string NextWarning() { lock (gate) return warnings.Count > 0 ? warnings.Dequeue() : null; }

        // Returns null if the time runs out.
        public string Receive(TimeSpan timeout)
        {
            var clock = Stopwatch.StartNew();
            for (; ; Thread.Yield())
            {
                lock (gate)
                {
                    string line = answer;
                    answer = null;
                    if (line != null) return line;
                    if (problem != null) throw new BridgeException(problem);
                    double leftMs = (timeout - clock.Elapsed).TotalMilliseconds;
                    if (leftMs <= 0) return null;
                    // A sleeping thread may wake a whole tick of the system's timer late: 16 ms on Windows.
                    double sleepMs = Math.Min(leftMs - TimerTickMs, int.MaxValue);
                    if (sleepMs >= 1) Monitor.Wait(gate, (int)sleepMs);
                }
            }
        }

        static Channel Run(Action<Channel> talk)
        {
            var channel = new Channel();
            new Thread(() =>
            {
                try { talk(channel); }
                catch (Exception error) { channel.Change(() => channel.problem = channel.Describe(error)); }
            }) { IsBackground = true, Name = "rl-client" }.Start();
            return channel;
        }

        // By the rules of Windows's command lines, which .NET follows on every system.
        static string Quoted(string argument)
        {
            var quoted = new StringBuilder("\"");
            int backslashes = 0;
            foreach (char each in argument)
            {
                if (each == '"') quoted.Append('\\', backslashes + 1);
                backslashes = each == '\\' ? backslashes + 1 : 0;
                quoted.Append(each);
            }
            return quoted.Append('\\', backslashes).Append('"').ToString();
        }

        string Describe(Exception error) =>
            $"the bridge has stopped: {error.Message}" + (warnings.Count > 0 ? $". It last printed: {warnings.Last()}" : "");

        void Change(Action change)
        {
            lock (gate)
            {
                change();
                Monitor.PulseAll(gate);
            }
        }

        void Exchange(Stream incoming, Stream outgoing)
        {
            using (outgoing)
            {
                var reader = new StreamReader(incoming, Encoding.UTF8);
                for (string line; (line = NextRequest()) != null;)
                {
                    byte[] bytes = Encoding.UTF8.GetBytes(line + "\n");
                    outgoing.Write(bytes, 0, bytes.Length);
                    outgoing.Flush();
                    string reply = reader.ReadLine() ?? throw new IOException("it closed the connection");
                    Change(() => answer = reply);
                }
            }
        }

        // Returns null once the channel is closed and its last line has gone.
        string NextRequest()
        {
            lock (gate)
            {
                while (requests.Count == 0 && !isClosed) Monitor.Wait(gate);
                return requests.Count > 0 ? requests.Dequeue() : null;
            }
        }

        void KeepWarnings(StreamReader printed)
        {
            for (string line; (line = printed.ReadLine()) != null;)
            {
                lock (gate)
                {
                    if (warnings.Count == MaxWarnings) warnings.Dequeue();
                    warnings.Enqueue(line);
                }
            }
        }
    }

    // Unity has no System.Text.Json. This writes what games pass, and reads what the bridge writes.
    static class Json
    {
        // Text that is JSON already.
        public sealed class Raw
        {
            public string Text;
        }

        public static Raw Copy(object value) => value == null ? null : new Raw { Text = Write(value) };

        public static string Write(object value) => Append(new StringBuilder(), value).ToString();

        public static Value Read(string text)
        {
            int at = 0;
            return Read(text, ref at);
        }

        static StringBuilder Append(StringBuilder json, object value)
        {
            var invariant = CultureInfo.InvariantCulture;
            switch (value)
            {
                case null: return json.Append("null");
                case Raw raw: return json.Append(raw.Text);
                case Value parsed: return json.Append(parsed.ToString());
                case bool flag: return json.Append(flag ? "true" : "false");
                case string text: return AppendText(json, text);
                case byte[] bytes: return json.Append('"').Append(Convert.ToBase64String(bytes)).Append('"');
                case ImageFile file: return Append(json.Append("{\"image\":"), file.Bytes).Append('}');
                case Enum choice: return json.Append(choice.ToString("D"));
                case float number: return json.Append(number.ToString("R", invariant));
                case double number: return json.Append(number.ToString("R", invariant));
                case IConvertible number when !(value is char || value is DateTime): return json.Append(number.ToString(invariant));
                case IDictionary fields:
                    json.Append('{');
                    foreach (DictionaryEntry field in fields)
                    {
                        if (field.Value == null) continue;
                        AppendText(Comma(json), Convert.ToString(field.Key, invariant));
                        Append(json.Append(':'), field.Value);
                    }
                    return json.Append('}');
                case IEnumerable items:
                    json.Append('[');
                    foreach (object item in items) Append(Comma(json), item);
                    return json.Append(']');
                default: throw new ArgumentException($"A {value.GetType().Name} cannot be sent. Pass its numbers in an array.");
            }
        }

        static StringBuilder Comma(StringBuilder json)
        {
            char last = json[json.Length - 1];
            return last == '{' || last == '[' ? json : json.Append(',');
        }

        static StringBuilder AppendText(StringBuilder json, string text)
        {
            json.Append('"');
            foreach (char each in text)
            {
                if (each < ' ' || each == '"' || each == '\\') json.Append("\\u").Append(((int)each).ToString("x4"));
                else json.Append(each);
            }
            return json.Append('"');
        }

        static Value Read(string text, ref int at)
        {
            switch (Peek(text, ref at))
            {
                case '{':
                    var fields = new Dictionary<string, Value>();
                    for (at++; Peek(text, ref at) != '}';) fields[ReadText(text, ref at)] = Read(text, ref at);
                    at++;
                    return new Value(fields);
                case '[':
                    var items = new List<Value>();
                    for (at++; Peek(text, ref at) != ']';) items.Add(Read(text, ref at));
                    at++;
                    return new Value(items);
                case '"':
                    return new Value(ReadText(text, ref at));
            }
            int start = at;
            while (at < text.Length && ",]} ".IndexOf(text[at]) < 0) at++;
            string word = text.Substring(start, at - start);
            if (word == "true" || word == "false") return new Value(word == "true");
            return word == "null" ? null : new Value(double.Parse(word, CultureInfo.InvariantCulture));
        }

        // The bridge's JSON is well formed, so commas and colons say nothing that the brackets do not.
        static char Peek(string text, ref int at)
        {
            while (text[at] == ' ' || text[at] == ',' || text[at] == ':') at++;
            return text[at];
        }

        static string ReadText(string text, ref int at)
        {
            var read = new StringBuilder();
            for (at++; text[at] != '"'; at++)
            {
                if (text[at] != '\\') read.Append(text[at]);
                else if (text[++at] != 'u') read.Append("\"\\/\b\f\n\r\t"["\"\\/bfnrt".IndexOf(text[at])]);
                else read.Append((char)Convert.ToInt32(text.Substring((at += 4) - 3, 4), 16));
            }
            at++;
            return read.ToString();
        }
    }
}
