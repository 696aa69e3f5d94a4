# Follows calibration.yaml where rows are mixed into a user's text. It is model-written, and shares
# nothing with the scoring sample. The kinds of document take turns, so any prefix is a fair mix.
- |
  class LRUCache(MutableMapping):
      """A mapping that discards the least recently used entry when it is full.

      If *on_evict* is given, it is called with the key and the value of each
      entry that is discarded. Looking a key up counts as a use; iterating
      over the mapping does not.
      """

      __slots__ = ('_data', '_maxsize', '_on_evict', 'hits', 'misses')

      def __init__(self, maxsize=128, *, on_evict=None):
          if not isinstance(maxsize, int) or maxsize <= 0:
              raise ValueError('maxsize must be a positive integer, not {!r}'
                               .format(maxsize))
          self._data = OrderedDict()
          self._maxsize = maxsize
          self._on_evict = on_evict
          self.hits = self.misses = 0

      def __getitem__(self, key):
          try:
              value = self._data[key]
          except KeyError:
              self.misses += 1
              raise
          else:
              self.hits += 1
          self._data.move_to_end(key)
          return value

      def __repr__(self):
          return '<%s with %d of %d items>' % (type(self).__name__,
                                               len(self), self._maxsize)
- - {role: user, content: "Why does ice float, and why does that matter for lakes?"}
  - role: assistant
    content: |-
      Ice floats because it is less dense than liquid water, which is unusual: most substances shrink as they freeze.

      In the liquid, molecules constantly make and break hydrogen bonds and can crowd close together. As water freezes, each molecule bonds to four others in an open, hexagonal lattice that takes up about 9% more space.

      This has several important consequences for lakes:

      1. They freeze from the top down. Water is densest at around 4°C, so the coldest water stays at the surface.
      2. The ice acts as a blanket, slowing further heat loss from the water beneath it.
      3. Fish, insects and plants can survive the winter in the liquid layer below.

      If ice sank, many lakes would freeze solid, and some might never fully thaw. In short, a small quirk of molecular geometry makes freshwater life possible in cold climates.
- |
  Shares in the semiconductor maker fell as much as 11 percent in after-hours trading on Wednesday, after it forecast fourth-quarter revenue below Wall Street's estimates and warned that customers were still working through excess inventory. The company now expects sales of $3.2 billion to $3.5 billion, compared with analysts' average estimate of $3.74 billion. "We're seeing continued weakness in industrial and automotive markets," its chief financial officer said on a conference call. Gross margin narrowed to 56.1% from 61.4% a year earlier. The board nevertheless approved a higher dividend and an additional $2 billion in buybacks.
- |
  import React, { useEffect, useState } from "react";
  import type { Order } from "../types";

  interface Props {
    customerId: string;
    onSelect?: (order: Order) => void;
  }

  export default function OrderList({ customerId, onSelect }: Props) {
    const [orders, setOrders] = useState<Order[]>([]);
    const [error, setError] = useState<string | null>(null);

    useEffect(() => {
      const controller = new AbortController();
      fetch(`/api/customers/${customerId}/orders`, { signal: controller.signal })
        .then((res) => (res.ok ? res.json() : Promise.reject(new Error(res.statusText))))
        .then(setOrders)
        .catch((err) => err.name !== "AbortError" && setError(err.message));
      return () => controller.abort();
    }, [customerId]);

    if (error) return <p className="text-red-600">Something went wrong: {error}</p>;
    return (
      <ul>
        {orders.map((order) => (
          <li key={order.id} onClick={() => onSelect?.(order)}>{order.total.toFixed(2)}</li>
        ))}
      </ul>
    );
  }
- - {role: user, content: "I start my first job next month. How should I set up a budget?"}
  - role: assistant
    content: |-
      Congratulations on the new job! A simple budget that you actually follow is better than a detailed one that you abandon. Here's a good way to get started:

      **Work out your take-home pay.** Use the amount that reaches your account after taxes and other deductions, not your salary.

      **List your fixed expenses.** These include rent, utilities, transportation, insurance, and minimum loan payments.

      **Try the 50/30/20 guideline.**
      - 50% for needs, such as housing and groceries
      - 30% for wants, such as eating out, hobbies, and travel
      - 20% for savings and paying off debt

      **Build an emergency fund.** Aim for three to six months of living expenses. Setting up an automatic transfer on payday makes this much easier.

      Finally, review your spending at the end of each month and adjust as needed. Remember, it's normal to get the numbers wrong at first. If your employer matches retirement contributions, be sure to take advantage of that too.
- |
  def _split_header(line, lineno, strict=True):
      # A continuation line starts with whitespace and belongs to the
      # previous field, so the caller must have joined those already.
      name, sep, value = line.partition(':')
      if not sep or not _is_token(name):
          if strict:
              raise HeaderError(f"line {lineno}: expected 'name: value', got {line!r}")
          return None, None
      return name.lower(), value.strip()

  def read_headers(fp, encoding='latin-1', limit=None):
      """Return a list of (name, value) pairs read from a binary file object.

      Reading stops at the first empty line, which is consumed.  Names are
      converted to lower case.  An EOFError is raised if the file ends before
      that, and a HeaderError if there are more than 'limit' fields."""
      fields = []
      for lineno, raw in enumerate(iter(fp.readline, b''), 1):
          line = raw.decode(encoding).rstrip('\r\n')
          if not line:
              break
          if line[0] in ' \t' and fields:
              # XXX: obsolete folding; should we warn about it?
              fields[-1] = (fields[-1][0], fields[-1][1] + ' ' + line.lstrip())
              continue
          elif limit is not None and len(fields) >= limit:
              raise HeaderError("too many fields")
          fields.append(_split_header(line, lineno))
      else:
          raise EOFError('unexpected end of headers')
      return [f for f in fields if f[0] is not None]
- |
  El ayuntamiento anunció ayer que las obras del nuevo tranvía comenzarán en primavera y durarán, según las previsiones, unos dieciocho meses. Los comerciantes del centro temen perder clientes, aunque reconocen que el tráfico se ha vuelto insoportable. O governo pretende reduzir o tempo de espera nos hospitais públicos, mas os sindicatos dizem que faltam médicos e enfermeiros em quase todas as regiões. Dopo una lunga giornata di lavoro, tornò a casa a piedi e si fermò a comprare il pane, come faceva ogni sera da vent'anni.
- - {role: user, content: "A train covers 150 km at 60 km/h and then 120 km at 80 km/h. Find the average speed for the trip."}
  - role: assistant
    content: |-
      To find the average speed, we divide the total distance by the total time.

      Step 1: Find the time for each part of the journey.
      - First part: 150 km / 60 km/h = 2.5 hours
      - Second part: 120 km / 80 km/h = 1.5 hours

      Step 2: Add up the distances and the times.
      - Total distance = 150 + 120 = 270 km
      - Total time = 2.5 + 1.5 = 4 hours

      Step 3: Divide.

      \[ \text{Average speed} = \frac{270}{4} = 67.5 \text{ km/h} \]

      Therefore, the answer is $\boxed{67.5}$ km/h. Note that this is less than 70, the mean of the two speeds, because the train spends more time at the lower one.
- |
  The Hanseatic League was a network of merchant guilds and market towns that dominated trade in the Baltic and North Seas from the thirteenth to the fifteenth century. Led by Lübeck, it had no permanent army, treasury or government, yet it maintained trading posts in London, Bruges, Bergen and Novgorod and defeated the Danish crown in 1370. Its ships carried grain, timber, furs and salted herring westward, returning with cloth and wine. Historians generally attribute its decline to the rise of territorial states and to Dutch competition; its last formal assembly, held in 1669, was attended by only nine members.
- |
  #include <condition_variable>
  #include <mutex>
  #include <optional>
  #include <queue>

  namespace util {

  // A queue that several threads may push to and pop from.
  template <typename T>
  class BlockingQueue {
   public:
    explicit BlockingQueue(std::size_t capacity) : capacity_(capacity) {}
    BlockingQueue(const BlockingQueue&) = delete;

    std::optional<T> Pop() {
      std::unique_lock<std::mutex> lock(mu_);
      not_empty_.wait(lock, [this] { return closed_ || !items_.empty(); });
      if (items_.empty()) {
        return std::nullopt;
      }
      T item = std::move(items_.front());
      items_.pop();
      not_full_.notify_one();
      return item;
    }

   private:
    const std::size_t capacity_;
    bool closed_ = false;
  };

  }  // namespace util
- - {role: user, content: "Write a very short story about a robot that learns to paint."}
  - role: assistant
    content: |-
      Once upon a time, in a quiet town at the foot of the hills, there lived a little robot whose job was to whitewash fences. Every day it painted them perfectly, and every day it felt that something was missing.

      One morning, a girl ran past and dropped her jar of blueberries. Purple juice splashed across the boards. The robot raised its brush to cover the stain, then paused. The shape looked just like a bird.

      "Aren't you going to fix it?" the girl asked, her eyes wide.

      "I think," the robot said slowly, "that it needs a branch to sit on."

      As the days went by, the fences filled with forests, rivers and stars. People came from far and wide to see them. And although its lines were never quite straight again, the robot had never been happier.
- |
  async def fetch_all(session: ClientSession, urls: Iterable[str], *, workers: int = 8) -> dict[str, bytes]:
      """Download each URL once.

      Args:
          session: An open session, which the caller closes.
          urls: The addresses to fetch. Duplicates are ignored.
          workers: The maximum number of concurrent requests.

      Returns:
          The body of each response that succeeded.
      """
      semaphore = asyncio.Semaphore(workers)
      results: dict[str, bytes] = {}

      async def fetch(url: str) -> None:
          async with semaphore, session.get(url, timeout=30) as response:
              if response.status != 200:
                  logger.warning("Skipping %s (status %d)", url, response.status)
                  return
              results[url] = await response.read()

      await asyncio.gather(*(fetch(url) for url in set(urls)))
      return results


  if __name__ == "__main__":
      logging.basicConfig(level=logging.INFO)
      sys.exit(asyncio.run(main(sys.argv[1:])))
- |
  Background: Hypertension is a leading modifiable risk factor for stroke, but adherence to treatment remains poor. Methods: We randomly assigned 1,284 adults (mean age, 61 years; 47% women) to text-message reminders or usual care. The primary outcome was the change in systolic blood pressure at 12 months. Results: The adjusted difference between groups was −3.4 mm Hg (95% confidence interval, −5.1 to −1.7; P<0.001). Adverse events were similar in the two groups. Conclusions: A low-cost intervention produced a modest but statistically significant improvement. Further studies are needed to determine whether the effect persists.
- - {role: user, content: "How do I read a CSV file in Python and total one column for each category?"}
  - role: assistant
    content: |-
      You can do this with the `pandas` library. Here's an example:

      ```python
      import pandas as pd

      # Read the file into a DataFrame
      df = pd.read_csv("sales.csv")

      # Group the rows by category and add up the amounts
      totals = df.groupby("category")["amount"].sum().sort_values(ascending=False)

      print(totals)
      ```

      In this code, `read_csv()` loads the data, `groupby()` collects the rows that share a category, and `sum()` adds the values in each group. Make sure to replace `"sales.csv"` and the column names with your own.

      If the column contains text such as `"N/A"`, convert it first with `pd.to_numeric(df["amount"], errors="coerce")`. This turns invalid entries into missing values, which are then skipped.
- |
  人工智能的发展正在改变许多行业的工作方式。专家认为，企业在提高效率的同时，也应该重视数据安全和个人隐私的保护。昨日は雨が降っていたので、一日中家で本を読んでいました。明日晴れたら、友達と公園へ行くつもりです。오늘 회의는 오후 세 시에 시작합니다.
- |
  /**
   * Finds users by e-mail address, ignoring case.
   *
   * @param email the address to look for; must not be {@code null}
   * @return the user, or an empty optional if there is none
   * @throws DataAccessException if the query fails
   */
  @Override
  @Transactional(readOnly = true)
  public Optional<User> findByEmail(final String email) {
      Objects.requireNonNull(email, "email");
      try (Connection connection = dataSource.getConnection();
           PreparedStatement statement = connection.prepareStatement(FIND_BY_EMAIL)) {
          statement.setString(1, email.toLowerCase(Locale.ROOT));
          ResultSet rs = statement.executeQuery();
          return rs.next() ? Optional.of(mapper.mapRow(rs)) : Optional.empty();
      } catch (SQLException e) {
          LOGGER.error("Query failed", e);
          throw new DataAccessException(e.getMessage(), e);
      }
  }
- - {role: user, content: "What was the Silk Road, and why was it significant?"}
  - role: assistant
    content: |-
      The Silk Road was not a single road but a vast network of trade routes that connected China with Central Asia, the Middle East, and the Mediterranean. It was in use from around the 2nd century BCE until the 15th century.

      Its significance goes well beyond the exchange of goods such as silk, spices, and horses. Firstly, it played a crucial role in the spread of religions, including Buddhism, Christianity, and Islam. Secondly, it allowed technologies like papermaking and gunpowder to travel west, where they had a profound impact on society. Additionally, cities along the way, such as Samarkand, grew into thriving centers of art and learning.

      However, the routes also carried disease, and they likely contributed to the spread of the Black Death. Overall, the Silk Road is often seen as an early form of globalization, and its influence can still be felt in the food, languages, and cultures of the region today.
- |
  #----------------------------------------------------------------------
  # Walking the tree
  #----------------------------------------------------------------------

  _SKIP = object()    # sentinel: do not descend into this node

  class Visitor:
      '''Base class for objects that walk a document.

      Subclasses define a method named visit_TAG for each tag that they want
      to handle.  The default is to visit the children in order.

      Attributes:
          depth       number of ancestors of the current node
          errors      list of messages collected so far
      '''

      def visit(self, node, *args, **kwargs):
          method = getattr(self, 'visit_' + node.tag, None)
          if method is None or not callable(method):
              method = self.default
          self.depth += 1
          try:
              result = method(node, *args, **kwargs)
          except (TypeError, AttributeError) as exc:
              self.errors.append('%s: %s' % (node.tag, exc))
              result = _SKIP
          finally:
              self.depth -= 1
          assert self.depth >= 0
          return None if result is _SKIP else result

      @classmethod
      def tags(cls):
          """Return the sorted names of the tags that this class handles."""
          return sorted(n[6:] for n in dir(cls) if n.startswith('visit_'))

      @property
      def ok(self):
          return not self.errors
- |
  She didn't turn on the light. The kitchen smelled of cold coffee, and somewhere upstairs a tap was dripping. Her brother's coat still hung on the back of the chair, exactly where he'd left it on Sunday, and for a moment she let herself believe that he had only gone out for cigarettes.

  "You shouldn't have come," said a voice from the doorway.

  She spun around. "How long have you been standing there?"

  "Long enough." Her aunt folded her arms. "Sit down, and I'll tell you what I know. But you won't like it, and you mustn't ever repeat it to your mother."
- - {role: system, content: "You can call get_forecast(city: string, days: integer). Reply with JSON when you call it."}
  - {role: user, content: "Will I need a coat in Oslo tomorrow?"}
  - {role: assistant, content: "{\"name\": \"get_forecast\", \"arguments\": {\"city\": \"Oslo\", \"days\": 2}}"}
  - {role: user, content: "{\"date\": \"2024-03-09\", \"high_c\": 3, \"low_c\": -4, \"conditions\": \"light snow\"}"}
  - {role: assistant, content: "Yes, you will. Tomorrow's forecast for Oslo is light snow, with a high of 3°C and a low of -4°C, so I'd recommend a warm coat, gloves, and waterproof shoes. Is there anything else I can help you with?"}
- |
  WITH monthly AS (
      SELECT c.region, DATE_TRUNC('month', o.created_at) AS month, SUM(o.amount) AS revenue
      FROM orders o
      INNER JOIN customers c ON c.id = o.customer_id
      WHERE o.status <> 'cancelled' AND o.created_at >= '2022-01-01'
      GROUP BY 1, 2
  )
  SELECT region, month, revenue - LAG(revenue) OVER (PARTITION BY region ORDER BY month) AS growth
  FROM monthly;

  CREATE TABLE IF NOT EXISTS sessions (
      id BIGSERIAL PRIMARY KEY,
      user_id INTEGER NOT NULL REFERENCES users (id) ON DELETE CASCADE,
      token VARCHAR(255) UNIQUE NOT NULL
  );
- - {role: user, content: "Write an email to my manager asking to move a project deadline by a week."}
  - role: assistant
    content: |-
      Subject: Request to Extend the Project Deadline

      Dear [Manager's Name],

      I hope this message finds you well. I am writing to ask whether we could move the deadline for the [Project Name] report from [Date] to [New Date].

      The data from our supplier arrived later than expected, and I would like to ensure that there is enough time to review it thoroughly. The first two sections are already complete, and I would be happy to share them in the meantime.

      I understand that this may affect the team's schedule, and I apologize for any inconvenience. Please let me know if you would like to discuss it further.

      Thank you for your understanding.

      Best regards,
      [Your Name]
- |
  \begin{lemma}\label{lem:contraction}
  Let $(X, d)$ be a complete metric space and suppose that $T \colon X \to X$ satisfies $d(Tx, Ty) \leq q \, d(x, y)$ for some $q < 1$. Then $T$ has a unique fixed point.
  \end{lemma}
  \begin{proof}
  Choose any $x_0 \in X$ and set $x_{n+1} = T x_n$. For $m > n$, the triangle inequality gives
  \begin{equation}
    d(x_m, x_n) \leq \sum_{k=n}^{m-1} q^k d(x_1, x_0) \leq \frac{q^n}{1 - q} \, d(x_1, x_0),
  \end{equation}
  so the sequence is Cauchy and converges to some $x^*$. Since $T$ is continuous, it follows that $T x^* = x^*$. Uniqueness is immediate.
  \end{proof}
- |
  class Attention(nn.Module):
      def __init__(self, dim, num_heads=8, dropout=0.1):
          super().__init__()
          self.num_heads = num_heads
          self.qkv = nn.Linear(dim, 3 * dim, bias=False)
          self.dropout = nn.Dropout(dropout)

      def forward(self, x, mask=None):
          batch_size, seq_len, _ = x.shape
          # (batch, seq, 3 * dim) -> 3 x (batch, heads, seq, head_dim)
          q, k, v = self.qkv(x).view(batch_size, seq_len, 3, self.num_heads, -1).permute(2, 0, 3, 1, 4)
          scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
          if mask is not None:
              scores = scores.masked_fill(~mask, float("-inf"))
          return self.dropout(scores.softmax(dim=-1)) @ v

  for epoch in range(config.epochs):
      for i, (inputs, labels) in enumerate(train_loader):
          optimizer.zero_grad()
          loss = criterion(model(inputs.to(device)), labels.to(device))
          loss.backward()
          optimizer.step()
      print(f"Epoch {epoch + 1}: loss = {loss.item():.4f}")
- - {role: user, content: "Should I adopt a puppy or an adult dog? I live in a flat and work from home."}
  - role: assistant
    content: |-
      Both can be wonderful companions, and the best choice depends on your lifestyle and how much time you have.

      Puppies need a lot of attention. They must go outside every couple of hours, which can be challenging without a garden, and they tend to chew furniture and interrupt meetings. On the other hand, you get to shape their training from the beginning.

      Adult dogs are often already house-trained, and their size and temperament are known. This makes it easier to find one that is calm and comfortable in a smaller space. Some may have habits or anxieties from their past, so it's important to be patient.

      Given your situation, I would suggest an adult dog with low to moderate energy. You might also consider fostering first, to see how you get along. Don't forget to check that your landlord allows pets. Good luck with your search!
- |
  Longtemps considérée comme un simple moyen de transport, la bicyclette est devenue un enjeu politique dans la plupart des grandes villes. Les élus y voient une façon peu coûteuse de lutter contre la pollution, tandis que certains habitants dénoncent la disparition des places de stationnement. Die Bundesregierung hat am Mittwoch einen Gesetzentwurf beschlossen, der den Ausbau erneuerbarer Energien beschleunigen soll. Kritiker bezweifeln jedoch, dass die Netze dafür ausreichen. Het museum is op maandag gesloten, maar in het weekend kunnen kinderen gratis naar binnen.
- |
  static int parse_options(struct context *ctx, const char *buf, size_t len)
  {
  	const char *p = buf, *end = buf + len;
  	int ret = 0;

  	if (unlikely(!ctx || len > MAX_OPTIONS_LEN))
  		return -EINVAL;

  	/* Each option is a type byte, a length byte and then its data. */
  	while (p + 2 <= end) {
  		uint8_t type = p[0], size = p[1];

  		switch (type & 0x7f) {
  		case OPT_NAME:
  			ctx->name = strndup(p + 2, size);
  			if (ctx->name == NULL) {
  				ret = -ENOMEM;
  				goto out;
  			}
  			break;
  		default:
  			ctx->flags |= FLAG_UNKNOWN;
  		}
  		p += 2 + size;
  	}
  out:
  	return ret;
  }
- - {role: user, content: "Explain recursion as if I were new to programming."}
  - role: assistant
    content: |-
      Imagine you're standing in a long queue and want to know your position. You ask the person in front of you, who asks the person in front of them, and so on. The first person says "one", and each answer is passed back with one added.

      That's recursion: a function solves a problem by calling itself on a smaller version of the same problem. It has two key components:

      * **Base case:** the simplest situation, which can be answered directly.
      * **Recursive case:** the step that makes the problem smaller.

      For example, in JavaScript:

      ```javascript
      function factorial(n) {
        if (n <= 1) {
          return 1; // base case
        }
        return n * factorial(n - 1);
      }

      console.log(factorial(5)); // Output: 120
      ```

      Without a base case, the function would keep calling itself until the program runs out of memory, which is known as a stack overflow.
- |
  Plate tectonics describes the outer shell of the Earth as a set of rigid plates that move a few centimetres a year over the weaker asthenosphere. New crust forms at mid-ocean ridges and is consumed at subduction zones, where one plate sinks beneath another and produces deep earthquakes and chains of volcanoes. Although Alfred Wegener had proposed continental drift in 1912, the idea was widely rejected until surveys in the 1960s revealed symmetrical magnetic stripes on the sea floor. Students can model the process with two sheets of paper. What would you expect to happen where two continents collide?
- |
  def merge_intervals(spans, gap=0):
      """Merge spans that overlap or lie within `gap` of each other.

      Parameters
      ----------
      spans : sequence of (int, int)
          Half-open intervals, in any order.
      gap : int, optional
          Default is 0.

      Examples
      --------
      >>> merge_intervals([(5, 8), (1, 3), (2, 4)])
      [(1, 4), (5, 8)]
      >>> merge_intervals([])
      []
      """
      merged = []
      for start, stop in sorted(spans, key=lambda s: s[0]):
          if merged and start <= merged[-1][1] + gap:
              merged[-1][1] = max(merged[-1][1], stop)
          else:
              merged.append([start, stop])
      return list(map(tuple, merged))

  try:
      from _speedups import merge_intervals
  except ImportError:
      pass

  __all__ = ["merge_intervals", "Interval", "IntervalError", "EMPTY"]
  _RANGE_RE = re.compile(r'^\s*(?P<lo>\d+)\s*(?:-\s*(?P<hi>\d+))?$', re.ASCII)
- - {role: user, content: "Give me a quick recipe that uses chickpeas and spinach."}
  - role: assistant
    content: |-
      Here's a simple and delicious curry that's ready in about 20 minutes.

      Ingredients:
      - 1 tablespoon olive oil
      - 1 onion, finely chopped
      - 2 cloves garlic, minced
      - 2 teaspoons curry powder
      - 1 can (400 g) chickpeas, drained and rinsed
      - 1 cup coconut milk
      - 3 handfuls fresh spinach

      Instructions:
      1. Heat the oil in a large pan over medium heat and cook the onion until soft, about 5 minutes.
      2. Add the garlic and spices, and stir until fragrant.
      3. Pour in the chickpeas and coconut milk, then simmer for 10 minutes.
      4. Stir in the spinach until it wilts, and season with salt and pepper to taste.

      Serve hot with rice or naan. Feel free to add a squeeze of lemon for extra flavor. Enjoy!
- |
  <!DOCTYPE html>
  <html lang="en">
  <head>
    <meta charset="utf-8">
    <title>Sign in</title>
    <style>
      .card { display: flex; margin: 0 auto; padding: 1.5rem; border: 1px solid #e5e7eb; }
      @media (max-width: 600px) { .card { flex-direction: column; } }
    </style>
  </head>
  <body>
    <form class="card" action="/login" method="post">
      <label for="user">Username</label>
      <input id="user" type="text" name="username" required>
      <button type="submit">Continue</button>
    </form>
  </body>
  </html>
- |
  Has anyone else had this happen after the latest update? My phone keeps dropping wifi every few mins, already tried resetting the router and forgetting the network. Super annoying bc I use it for work.

  > did you try turning off the battery saver?

  Yep, first thing I did. EDIT: ok so it turns out it only happens on 5GHz, switched to 2.4 and it's fine now?? Leaving this here in case somebody finds it in 5 years. Thanks everyone, you guys are the best 🙏
- - {role: user, content: "Is social media good or bad for society?"}
  - role: assistant
    content: |-
      This is a complex question, and researchers themselves disagree. There are reasonable points on both sides.

      ### Potential benefits
      It helps people stay in touch across long distances, gives a voice to groups that were previously overlooked, and lets small organizations reach an audience at little cost.

      ### Potential harms
      Platforms are designed to hold attention, which can reward outrage and misinformation. Some studies also link heavy use to anxiety and poor sleep, particularly among teenagers, although it is difficult to establish cause and effect.

      ### Conclusion
      Ultimately, the effects seem to depend on how it is used, by whom, and under what rules. As an AI, I don't have personal experience of it, but I can go into more detail on any of these aspects if you'd like.
- |
  from django.db import models
  from django.shortcuts import get_object_or_404, redirect, render

  from .forms import CommentForm


  class Article(models.Model):
      title = models.CharField(max_length=200)
      author = models.ForeignKey(settings.AUTH_USER_MODEL, on_delete=models.CASCADE)
      published = models.DateTimeField(null=True, blank=True)

      class Meta:
          ordering = ["-published"]

      def __str__(self):
          return self.title


  @login_required
  def add_comment(request, pk):
      article = get_object_or_404(Article, pk=pk)
      form = CommentForm(request.POST or None)
      if request.method == "POST" and form.is_valid():
          form.save(article=article, user=request.user)
          return redirect("article-detail", pk=article.pk)
      return render(request, "blog/comment.html", {"form": form})
- |
  The appellant contends that the trial court erred in admitting the statement, because it was obtained before she had been advised of her rights. We review that ruling de novo. A person is in custody when, under the totality of the circumstances, a reasonable person would not have felt free to leave. Here the interview lasted less than an hour, the door was unlocked, and she was twice told that she could go. We therefore conclude that no warning was required. Even assuming otherwise, any error was harmless in light of the remaining evidence. Accordingly, the judgment is affirmed.
- - {role: user, content: "How many ways can a committee of 3 be chosen from 5 women and 4 men, if it must include at least one man?"}
  - role: assistant
    content: |-
      Let me think about this. I could count the cases with one, two or three men, but it's probably easier to use the complement.

      There are 9 people in all, so the number of committees is C(9, 3) = 9 × 8 × 7 / 6 = 84. Those with no men are chosen from the women alone: C(5, 3) = 10. That leaves 84 − 10 = 74.

      Wait, let me double-check by counting directly. One man: 4 × 10 = 40. Two men: 6 × 5 = 30. Three men: 4. And 40 + 30 + 4 = 74, which matches.

      So the answer is **74**.
- |
  func (s *Server) handleUpload(w http.ResponseWriter, r *http.Request) {
  	ctx, cancel := context.WithTimeout(r.Context(), 10*time.Second)
  	defer cancel()

  	var req UploadRequest
  	if err := json.NewDecoder(r.Body).Decode(&req); err != nil {
  		http.Error(w, fmt.Sprintf("invalid body: %v", err), http.StatusBadRequest)
  		return
  	}
  	s.store.Put(ctx, req.Key, req.Data)
  }

  #[derive(Debug, Clone, PartialEq)]
  pub enum Token<'a> {
      Number(f64),
      Ident(&'a str),
  }

  pub fn load(path: &Path) -> Result<Config, Box<dyn Error>> {
      let text = fs::read_to_string(path)?;
      match toml::from_str(&text) {
          Ok(config) => Ok(config),
          Err(e) => Err(e.into()),
      }
  }
- |
  Учёные обнаружили, что птицы, живущие в больших городах, поют громче и выше, чем их лесные сородичи. По мнению авторов исследования, так они приспосабливаются к шуму машин. تقع المدينة على ضفاف النهر وتشتهر بأسواقها القديمة. भारत एक विशाल देश है। W przyszłym tygodniu jedziemy nad morze. Hôm nay trời rất đẹp. Yarın sabah erken kalkmam gerekiyor.
- - {role: user, content: "Write a short poem about the first snow."}
  - role: assistant
    content: |-
      It came at night without a sound,
      And laid its hush on roof and ground.
      The streetlamps glow with softer light,
      The weary world is dressed in white.

      A fox has stitched across the lawn
      A silver thread from dusk to dawn,
      And children, breathless at the pane,
      Believe in everything again.
  - {role: user, content: "Lovely. What techniques did you use?"}
  - {role: assistant, content: "Thank you! The poem is written in rhyming couplets with a steady four-beat rhythm, which creates a gentle, song-like feeling. It uses personification in \"the weary world is dressed in white\", and a metaphor that compares the fox's tracks to stitching. Together, these images convey a sense of peace and renewal."}
- |
  def copy_tree(src, dst, ignore=(), follow_links=False):
      """Copy the directory src to dst and return the number of files written.

      The optional 'ignore' argument is a sequence of glob patterns.  If
      follow_links is false (the default), symbolic links are recreated
      rather than followed.  Note that file ownership is not preserved.
      """
      count = 0
      os.makedirs(dst, exist_ok=True)
      for name in os.listdir(src):
          if any(fnmatch.fnmatch(name, pat) for pat in ignore):
              continue
          source, target = os.path.join(src, name), os.path.join(dst, name)
          # Check for links first, since isdir() follows them and we could
          # otherwise recurse forever.
          if os.path.islink(source) and not follow_links:
              os.symlink(os.readlink(source), target)
          elif os.path.isdir(source):
              count += copy_tree(source, target, ignore, follow_links)
          else:
              try:
                  with open(source, 'rb') as fin, open(target, 'wb') as fout:
                      while chunk := fin.read(1 << 16):
                          fout.write(chunk)
              except OSError as err:
                  if err.errno != errno.EACCES:
                      raise
                  warnings.warn("cannot read {}".format(source),
                                RuntimeWarning, stacklevel=2)
              else:
                  count += 1
      return count
- |
  Meet the desk lamp that adapts to your day. With five brightness levels, a warm-to-cool dial and a built-in USB-C port, it's the perfect addition to any home office, dorm room or bedside table. The aluminum arm folds flat in seconds, and the flicker-free LEDs last up to 50,000 hours. Order today and get free shipping, plus our 30-day money-back guarantee! ★★★★☆ "Bright, sturdy and easy to set up. My only complaint is that the cord is a bit short." Sign up for our newsletter to receive exclusive offers.
- - {role: user, content: "I've had a headache every afternoon this week. What could be causing it?"}
  - role: assistant
    content: |-
      I'm not a doctor, but afternoon headaches are common and often have an everyday cause. Some possibilities include:

      1. Dehydration: Not drinking enough water during the day is a frequent trigger.
      2. Skipped meals: Low blood sugar can lead to headaches, especially if you have a light lunch.
      3. Eye strain: Looking at a screen for long periods can tire the muscles around your eyes. Try taking regular breaks.
      4. Tension: Stress and poor posture can tighten your neck and shoulders.
      5. Caffeine: The effect of your morning coffee may be wearing off.

      Keeping a diary of your symptoms can help you identify a pattern. If the headaches continue or get worse, it's a good idea to consult a healthcare professional. Seek urgent care if the pain is sudden and severe, or comes with fever, confusion, weakness, or changes in vision.
- |
  FROM python:3.11-slim
  WORKDIR /app
  COPY requirements.txt .
  RUN pip install --no-cache-dir -r requirements.txt
  CMD ["gunicorn", "--workers", "4", "app:server"]

  apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: web
  spec:
    replicas: 3
    template:
      spec:
        containers:
          - name: web
            image: web:1.4.2
            ports:
              - containerPort: 8080

  2023-11-02 14:07:51,208 ERROR [worker-3] Job 4812 failed after 3 attempts
  Traceback (most recent call last):
    File "jobs/runner.py", line 88, in run
      total = row["price"] * row["quantity"]
  TypeError: unsupported operand type(s) for *: 'NoneType' and 'int'
- - {role: user, content: "What's the difference between a process and a thread?"}
  - role: assistant
    content: |-
      A process is an independent program in execution, while a thread is a single sequence of instructions within a process. The main differences are as follows:

      | Feature | Process | Thread |
      |---------|---------|--------|
      | Memory | Has its own address space | Shares it with other threads |
      | Creation | Relatively slow | Fast and lightweight |
      | Failure | Usually affects only itself | Can crash the whole program |

      For instance, a web browser may run each tab as a separate process for security, and use multiple threads within a tab to render the page and handle user input at the same time.

      In summary, use processes when you need isolation, and threads when tasks need to share data efficiently. Keep in mind that shared data must be protected, for example with locks, to avoid race conditions.
- |
  Born in Warsaw in 1867, Marie Curie moved to Paris at twenty-four, since universities at home did not admit women. With her husband Pierre she discovered polonium and radium, processing tonnes of pitchblende in a leaking shed. She shared the Nobel Prize in Physics in 1903 and won the chemistry prize alone eight years later. During the First World War she organised mobile X-ray units for field hospitals, and drove one herself. Her death in 1934 is usually attributed to long exposure to radiation; her notebooks are still kept in lead-lined boxes.
- |
  class Priority(enum.IntEnum):
      LOW = 0
      NORMAL = 1
      URGENT = 2

  @dataclass(frozen=True)
  class Task:
      name: str
      priority: Priority = Priority.NORMAL
      depends_on: Tuple[str, ...] = ()

      def __eq__(self, other):
          if not isinstance(other, Task):
              return NotImplemented
          return (self.name == other.name and
                  self.depends_on == other.depends_on)

  def schedule(tasks):
      """Yield the tasks in an order that respects their dependencies."""
      pending = {t.name: set(t.depends_on) for t in tasks}
      while pending:
          ready = [name for name, deps in pending.items() if not deps]
          if not ready:
              msg = 'cycle among ' + ', '.join(map(repr, pending))
              raise RuntimeError(msg) from None
          for name in ready:
              del pending[name]
              yield name
          # Whatever waited for these can now go ahead.
          for deps in pending.values():
              deps.difference_update(ready)

  @pytest.mark.parametrize("size", [0, 1, 10])
  def test_schedule_keeps_every_task(size):
      assert len(list(schedule([Task(str(i)) for i in range(size)]))) == size
- - {role: user, content: "Can you help me get better at speaking in public? I get very nervous."}
  - role: assistant
    content: |-
      Of course! Feeling nervous is completely natural, and even experienced speakers feel it. The goal isn't to get rid of the nerves, but to manage them.

      Start by knowing your material well. Rather than memorizing every word, focus on three or four main points and the stories that support them. Next, practice out loud, ideally in front of a friend who can give you honest feedback. Recording yourself can also be very helpful.

      On the day, arrive early and take a few slow, deep breaths. When you begin, speak a little more slowly than feels normal, make eye contact, and don't be afraid to pause. If you make a mistake, simply move on; chances are that no one noticed.

      Most importantly, be kind to yourself. Confidence comes with experience, so look for small opportunities to speak, and celebrate your progress along the way.
- |
  Question: Which of the following best explains why a central bank might sell government bonds?
  A. To increase the money supply
  B. To raise short-term interest rates
  C. To reduce the budget deficit
  D. To weaken the currency
  Answer: B. Selling bonds withdraws reserves from the banking system, which makes borrowing more expensive.

  Question: Balance the equation C3H8 + O2 → CO2 + H2O. How many moles of oxygen react with 2.0 mol of propane?
  Answer: C3H8 + 5 O2 → 3 CO2 + 4 H2O, so 10 mol are needed.
- |
  const express = require('express');
  const router = express.Router();

  /**
   * Groups the items by the result of `keyOf`.
   * @param {Array} items
   */
  function groupBy(items, keyOf) {
    return items.reduce((groups, item) => {
      (groups[keyOf(item)] ??= []).push(item);
      return groups;
    }, {});
  }

  router.get('/items/:id', async (req, res, next) => {
    try {
      const item = await Item.findById(req.params.id);
      if (!item) {
        return res.status(404).json({ message: 'Item not found' });
      }
      res.json(item);
    } catch (error) {
      next(error);
    }
  });

  module.exports = { router, groupBy };
- - {role: user, content: "Pretend you are a ship's cook in 1790 and tell me about your day."}
  - role: assistant
    content: |-
      *wipes hands on a greasy apron*

      Ah, come in out of the wind, friend, and mind your head! I've been up since four, coaxing a fire out of damp wood, with two hundred hungry souls to feed by noon. Today it's salt pork and pease, same as it was on Thursday, and biscuit so hard you could mend the hull with it. The lads grumble, of course, but I've yet to see a plate come back full.

      We've been eleven weeks at sea, and I'd trade my good leg for a basket of fresh onions. Still, when the evening is calm and someone strikes up a fiddle, there's no place I'd rather be. Now then, are you going to stand there, or will you help me with these pots?
- |
  So, um, the thing people get wrong about practice is they think it's about time, right? Like, if I just put in the hours. And I did that for years, and I basically didn't improve at all. And then my coach said, you know, show me the part you can't do. And I was like, well, I don't want to. [laughter] But that's the whole point. That's really interesting, and I want to come back to it after the break, because I think a lot of our listeners are going to recognize themselves in that.
- |
  def format_table(rows, header=None, indent=0, sep='  '):
      """Format rows of values as aligned text.

      Numbers are right-justified and everything else is converted with str().
      This function is deprecated; use Table.render() instead."""
      if header is not None:
          rows = [tuple(header)] + list(rows)
      if len({len(row) for row in rows}) > 1:
          raise TypeError('all rows must have the same length')
      widths = [max(len(str(x)) for x in column) for column in zip(*rows)]
      lines = []
      for i, row in enumerate(rows):
          cells = []
          for value, width in zip(row, widths):
              if isinstance(value, (int, float)) and not isinstance(value, bool):
                  cells.append(str(value).rjust(width))
              else:
                  cells.append(str(value).ljust(width))
          lines.append(' ' * indent + sep.join(cells))
          if i == 0 and header:
              # Underline the header.  See also the comment in render().
              lines.append('-' * len(lines[0]))
      return '\n'.join(lines)

  def memoize(func):
      cache = {}
      @functools.wraps(func)
      def wrapper(*args):
          if args not in cache:
              cache[args] = func(*args)
          return cache[args]
      wrapper.cache_clear = cache.clear
      return wrapper
- - {role: user, content: "How do solar panels turn light into power?"}
  - role: assistant
    content: |-
      Solar panels work through a process called the photovoltaic effect. Each panel is made up of many cells, which typically consist of two layers of silicon. One layer is treated so that it has extra electrons, and the other so that it has too few. This creates an electric field where they meet.

      When sunlight strikes a cell, particles of light called photons knock electrons loose from their atoms. The field pushes these electrons in one direction, and metal contacts collect them, resulting in a direct current (DC). A device known as an inverter then converts this into the alternating current (AC) that household appliances use.

      The amount of energy produced depends on several factors, including the angle of the roof, the weather, and the temperature. Most modern panels are approximately 20% efficient and last for 25 years or more.
- |
  # Contributing

  Thanks for your interest! Please read the [code of conduct](CODE_OF_CONDUCT.md) before you open an issue.

  ## Pull requests

  1. Fork the repository and create a branch from `main`.
  2. Run `npm install` and `npm test`.
  3. Describe **what** changed and **why**.

  > **Note**
  > The `timeout` option is given in milliseconds and defaults to `5000`. Set it to `0` to wait indefinitely.

  diff --git a/src/client.js b/src/client.js
  @@ -41,7 +41,7 @@ class Client {
  -    if (retries > this.max) {
  +    if (retries >= this.max) {
- - {role: user, content: "Fix the grammar: \"Me and him has went to the libary yesterday, but it was close.\""}
  - {role: assistant, content: "\"He and I went to the library yesterday, but it was closed.\"\n\nThe subject of a sentence takes \"he and I\", a finished action in the past takes the simple past tense, and the adjective is \"closed\". I also corrected the spelling of \"library\"."}
  - {role: user, content: "Is this review positive or negative? \"Slow start, but by the end I couldn't put it down.\""}
  - {role: assistant, content: "The review is positive overall. Although the reader found the beginning slow, the phrase \"couldn't put it down\" shows that they were thoroughly engaged."}
- |
  The visitors equalised in the 78th minute, when a corner was only half cleared and their captain drove the loose ball through a crowd of legs. It was no more than they deserved. The result leaves the champions four points clear with six games remaining, although they have now won just one of their last five. Elsewhere, the opening day of the Test was washed out, and the top seed came from a set down to win 4-6, 7-5, 6-2 and reach her third consecutive final.
- |
  using System;
  using System.Linq;

  namespace Inventory.Services
  {
      public sealed class StockService : IStockService
      {
          private readonly AppDbContext _context;

          public async Task<List<Product>> GetLowStockAsync(int threshold)
          {
              return await _context.Products
                  .Where(p => p.Quantity < threshold && !p.IsDeleted)
                  .OrderBy(p => p.Name)
                  .ToListAsync();
          }
      }
  }

  #!/usr/bin/env bash
  set -euo pipefail
  # Report any disk that is more than 90% full.
  df -P | awk 'NR > 1 { print $5, $6 }' | while read -r used mount; do
    if [[ "${used%\%}" -ge 90 ]]; then
      echo "Warning: $mount is at $used" >&2
    fi
  done
- - {role: user, content: "Suggest some ways for our school to cut down on waste."}
  - role: assistant
    content: |-
      That's a great goal! Here are some ideas to consider:

      1. **Conduct an audit**: Spend a week sorting and weighing what gets thrown away. This will show you where you can make the biggest difference.

      2. **Compost food scraps**: Place clearly labeled bins in the cafeteria, and use the compost in a school garden.

      3. **Reduce paper use**: Encourage teachers to share assignments online and to print on both sides.

      4. **Organize a swap**: Families can exchange uniforms, books, and sports equipment instead of buying new ones.

      5. **Get students involved**: A friendly competition between classes can build enthusiasm and a sense of community.

      By starting small and sharing the results regularly, you can create habits that last well beyond the classroom. I hope this helps!
- |
  What does it mean to say that we know something? For centuries the standard answer was that knowledge is justified true belief. Yet suppose that you glance at a clock which, unknown to you, stopped exactly twelve hours ago. Your belief about the time is true, and you have good reason to hold it, but few would say that you know. Some philosophers respond by adding a further condition, requiring that the belief be formed by a reliable process. Others suspect that the concept cannot be analysed at all, and that we should treat it as basic.
