# The built-in calibration text. It is model-written, and shares nothing with the scoring sample.
# Rows are cut from the start, so the kinds of document take turns and any prefix is a fair mix.
- |
  Ravenna is a city in Emilia-Romagna, about 8 km from the Adriatic coast. Honorius moved the Western Roman court there in 402, trusting its marshes to deter the Visigoths, and it later served Odoacer and the Ostrogothic king Theodoric. Byzantine troops under Belisarius captured it in 540. Eight of its monuments, including the octagonal Basilica of San Vitale, were inscribed by UNESCO in 1996. Dante, exiled from Florence, died there of fever in September 1321.
- |
  class RetryPolicy(BasePolicy):
      """Decide whether a failed request should be sent again.

      Raises ValueError if *attempts* is negative.
      """

      def __init__(self, attempts=3, *, backoff=0.5, **kwargs):
          super().__init__(**kwargs)
          if not isinstance(attempts, int) or attempts < 0:
              raise ValueError(f"invalid attempts: {attempts!r}")
          self._delays = [backoff * 2**n for n in range(attempts)]

      def __repr__(self):
          return '<%s %r>' % (type(self).__name__, self._delays)
- |
  The band's third album was recorded in six weeks at a converted chapel and released on 14 March 1994. Critics praised its sparse, gospel-influenced arrangements, although one reviewer called the lyrics "wilfully obscure" and awarded two stars out of five. The lead single peaked at number 17 on the UK Singles Chart and was later certified gold. After the drummer quit during an American tour, the remaining members sued their label over unpaid royalties; they did not perform together again until a charity concert in 2008.
- - {role: user, content: "My laptop gets really hot and the battery only lasts an hour. Any idea what's wrong?"}
  - {role: assistant, content: "Heat and short battery life usually share a cause. Try these steps:\n\n1. **Check for runaway processes** in Task Manager or Activity Monitor.\n2. **Clear the vents** with compressed air.\n\nIf it's over four years old, the battery itself may need replacing."}
- |
  At dawn on 6 June, two infantry battalions, supported by artillery and a squadron of tanks, attacked the ridge north of the village. The defenders held until their ammunition ran low, then withdrew across the river, having lost some 1,200 men killed, wounded or captured. Offshore, the cruiser was struck by a torpedo and towed back to port, where she was decommissioned and sold for scrap. The general, who had been promoted only that spring, was relieved of command, and historians still dispute whether he had disobeyed his orders.
- |
  Theorem. If $f:[a,b]\to\mathbb{R}$ is continuous, then $F(x)=\int_a^x f(t)\,dt$ is differentiable. Proof: given $\epsilon>0$, choose $\delta$ such that $|f(t)-f(x)|<\epsilon$ whenever $|t-x|<\delta$. For example, the area under y = 3x^2 from 2 to 5 is 125 - 8 = 117.
- |
  La niebla cubría el puerto cuando los pescadores regresaron con las redes vacías. Le conseil municipal a voté hier la rénovation de l'ancienne gare. Wegen eines Unfalls bleibt die Autobahn bis Mittwoch gesperrt. 今天的会议推迟到下午三点。
- |
  The okapi (Okapia johnstoni) is a solitary mammal endemic to the rainforests of the northeastern Congo. Adults stand roughly 1.5 m (4.9 ft) at the shoulder and weigh 200 to 350 kg; females are slightly larger than males. Despite its zebra-like stripes, its closest living relative is the giraffe. It browses on leaves, ferns and fungi, and bears a single calf after a gestation of about fifteen months. Logging, mining and poaching have reduced its range, and the species is classified as endangered.
- |
  import os, re, sys
  from collections import defaultdict

  _TOKEN = re.compile(r'^\s*(\w+)\s*=\s*(.*)$')

  def _load(path, default=None):
      # Fall back to the parent module when the file has gone away.
      try:
          with open(os.path.join(ROOT, path), encoding='utf-8') as fp:
              lines = fp.readlines()
      except (OSError, AttributeError) as exc:
          return getattr(sys.modules.get(__name__), 'cache', default)
      result = defaultdict(list)
      for lineno, line in enumerate(lines):
          if (match := _TOKEN.match(line)) is None:
              continue
          result[match.group(1)].append((lineno, line[match.end():]))
      return result
- |
  An English actress best known for television comedy, she was born in Leeds, the youngest daughter of a railway clerk, and made her stage debut at nineteen in a touring production of Twelfth Night. She had a recurring role in a BBC hospital drama from 1987 to 1991 and starred opposite her future husband in two feature films. In the series finale, which drew 9.4 million viewers, her character discovers that her brother faked his own death. The episode won a BAFTA, and its director said he had rewritten the ending overnight.
- |
  "You said you'd be back by ten," he whispered.
  I didn't answer. My boots were full of snow and I could barely feel my hands. Somewhere upstairs a door slammed, and we both froze.
  "Does she know?"
  "Not yet. God, I hope not."
- |
  The storm formed from a tropical wave on August 21 and moved west-northwest, strengthening into a Category 3 hurricane with sustained winds of 115 mph (185 km/h). It made landfall in Louisiana four days later, flooding Highway 90 and leaving 340,000 homes without power. Damage was estimated at $2.6 billion. The governor declared a state of emergency, and Congress approved federal aid in October, despite objections from several Republican senators. Insurers' shares fell 4% on Monday, according to a spokeswoman for the exchange.
- |
  #include <stdio.h>

  static int append(struct buffer *buf, const char *src, size_t len) {
      if (buf == NULL || buf->used + len > buf->cap) return -1;  /* full */
      for (size_t i = 0; i < len; ++i) buf->data[buf->used++] = src[i];
      return 0;
  }

  export const fetchUser = async (id: string): Promise<User> => {
    const res = await fetch(`/api/users/${id}`, { method: "GET" });
    return res.json();
  };
- |
  Du Fu (712–770) was a poet of the Tang dynasty whose career as an official was wrecked by the An Lushan Rebellion. Little read in his lifetime, he came to be revered by Confucian scholars for his compassion towards conscripts and peasants. In Europe a comparable reversal befell Bach, whose cantatas were neglected until Mendelssohn revived his sacred music in Berlin. Such reputations, it has been argued, owe as much to editors, patrons and the politics of later centuries as to the works themselves.
- - {role: user, content: "Write a function that removes duplicates from a list but keeps the order."}
  - {role: assistant, content: "Sure! Dictionaries remember insertion order:\n\n```python\ndef unique(items: list[str]) -> list[str]:\n    return list(dict.fromkeys(items))\n```\n\nThis runs in O(n) time, provided the items are hashable."}
- |
  The club finished third in the 2011–12 season, their best result since promotion, and reached the cup semi-final, which they lost 2–1 after extra time. Their Brazilian striker, signed on loan in January, scored 14 goals in 19 appearances. The stadium, designed in the Art Deco style and built of reinforced concrete, was enlarged to hold 27,500 spectators. A video game based on the league sold poorly in Japan, where players complained of repetitive missions and a clumsy camera, and a planned sequel for the PlayStation was cancelled.
- |
  Insulin binds a tyrosine kinase receptor, triggering the translocation of GLUT4 to the plasma membrane. In a randomized trial (n = 482), patients given the drug had significantly lower fasting glucose than controls (p < 0.01), but reported more nausea. By contrast, xenon is chemically almost inert: its first compound was synthesized only in 1962, and its isotopes are used to date meteorites and the early Solar System.
- |
  Поезд прибыл на станцию с опозданием на два часа. 駅の近くに新しい図書館ができました。 오늘은 날씨가 맑습니다. Il museo resterà chiuso fino a lunedì. As crianças brincavam no quintal. افتتحت المدرسة أبوابها صباح اليوم.
- |
      def resolve(self, name, obj=None):
          """Return the attribute called `name`, searching base classes in order.

          The optional argument is an instance whose __dict__ is tried first.
          """
          for cls in type(obj).__mro__:
              if name in cls.__dict__ and not name.startswith('_'):
                  value = cls.__dict__[name]
                  break
          else:
              raise KeyError('no such member: {}'.format(name))
          # XXX: descriptors may have side effects, so don't call them here
          while hasattr(value, '__wrapped__'):
              value = value.__wrapped__
          assert callable(value), "expected a function or method"
          return value, len(self.args) - 1
- |
  The parish church dates from the twelfth century, though its tower was rebuilt after a fire in 1703. Henry VIII granted the manor to a courtier when the abbey was dissolved, and it passed by marriage to the earls of Derby. The route leaves the town along a former turnpike, crosses the railway, and continues east through farmland for 6.2 miles before ending at a junction with the motorway. At the 2001 census the population was 3,874, most of whom commuted to Manchester or worked in textiles.
- |
  honestly I wouldn't bother with the premium one lol. Bought mine last year for like $40 and it's been totally fine... the only downside is the app, which SUCKS. Edit: thanks for the replies everyone! 😊
- |
  The Licensee shall indemnify and hold harmless the Company against all claims arising out of any breach of Section 4(b). The Supreme Court reversed, holding that the statute violated the Fourteenth Amendment; three justices dissented. Activists who had campaigned for women's suffrage and the abolition of slavery regarded such rulings as proof that the Constitution could be made to serve those whom its authors had excluded.
- - {role: user, content: "A tank holds 480 litres and drains at 12 litres a minute. How long until it is a quarter full?"}
  - {role: assistant, content: "A quarter of 480 is 120, so 480 - 120 = 360 litres must drain. At 12 litres a minute that takes 360 / 12 = 30 minutes.\n\nThe answer is **30 minutes**."}
- |
  In Egyptian myth, Osiris is murdered by his brother Set and restored by Isis, who conceives the falcon god Horus. Temples at Abydos staged the story each year, and pharaohs claimed descent from its hero. Archaeologists excavating the site in the 1890s found ivory labels, pottery and the graves of sacrificed servants. Similar tales of dying and returning deities occur in Mesopotamia, Greece and India, but most modern scholars reject the idea of a single origin.
- |
  $ git clone --depth 1 "$REPO" && cd service
  $ docker build -t service:1.4.2 . 2>&1 | tee build.log
  ERROR 2024-03-09T17:42:08Z connection refused (errno=111)

  <div class="card" id="main"><a href="/docs/index.html">Read more</a></div>
  {"status": "ok", "items": [{"id": 7, "tags": ["new"], "price": 19.99, "owner": null}]}
- |
  The novel follows an orphaned servant who inherits a plantation in Jamaica and slowly learns how the fortune was made. Serialized in 1868, it scandalized Victorian readers, and the author, who published under a male pseudonym, burned the manuscript of its sequel. Feminist critics rediscovered the book a century later. A musical adaptation opened on Broadway in 2003, ran for 212 performances, and was nominated for four Tony Awards.
- |
  Whisk the eggs with 2 tbsp sugar until pale, fold in the flour, and bake at 180°C for 25 minutes. To stretch your hamstrings safely, keep your back straight and breathe out as you lean forward. Students will learn to identify the main idea of a paragraph, and should work in pairs to answer the questions below.
- |
  package main

  func (s *Server) Close(ctx context.Context) error {
  	s.mu.Lock()
  	defer s.mu.Unlock()
  	if err := s.db.Ping(ctx); err != nil {
  		return fmt.Errorf("close: %w", err)
  	}
  	return nil
  }

  public final class Invoice implements Comparable<Invoice> {
      private final Map<String, BigDecimal> lines = new HashMap<>();

      @Override
      public int compareTo(Invoice other) { return total().compareTo(other.total()); }
  }
- |
  Nigeria gained independence from Britain on 1 October 1960 and became a republic three years later. A coup in January 1966 killed the prime minister, and the secession of Biafra led to a civil war in which famine claimed over a million lives. Oil exports financed a new capital at Abuja, while inflation and corruption eroded wages. Elections in 1999 ended military rule. More than 500 languages are spoken, of which Hausa, Yoruba and Igbo are the largest.
- - {role: user, content: "Peux-tu traduire en anglais : « Je voudrais réserver une table pour ce soir » ?"}
  - {role: assistant, content: "Bien sûr : \"I would like to book a table for tonight.\""}
  - {role: user, content: "Merci ! Und auf Deutsch?"}
  - {role: assistant, content: "„Ich möchte für heute Abend einen Tisch reservieren.“"}
- |
  A neutron star packs about 1.4 solar masses into a sphere some 20 km across. As the core of a supergiant collapses, electrons and protons combine, and conservation of angular momentum spins the remnant up to hundreds of revolutions per second. The first pulsar was detected at Cambridge in 1967. Gravitational waves from a merger, observed fifty years later, confirmed that such collisions forge gold and other heavy elements.
- |
  import numpy as np
  import torch.nn as nn

  @dataclass(frozen=True)
  class Config:
      hidden: int = 256
      dropout: float = 0.1

  def train(model, loader, optimizer, epochs=10):
      for epoch in range(epochs):
          losses = []
          for x, y in loader:
              loss = nn.functional.cross_entropy(model(x.to(device)), y)
              optimizer.zero_grad()
              loss.backward()
              optimizer.step()
              losses.append(loss.item())
          print(f"epoch {epoch}: {np.mean(losses):.4f}")

  if __name__ == "__main__":
      main()
- |
  Dear colleagues,

  Following Thursday's board meeting, I am pleased to confirm that third-quarter revenue rose 8.5% year on year, driven by subscriptions in Asia-Pacific. Operating margins remain under pressure, however, so hiring is paused until further notice. Please send your revised budgets to Finance by Friday, and don't hesitate to contact me with any concerns.

  Kind regards
- |
  Let A be an n × n matrix with eigenvalues λ₁, …, λₙ. Then det(A) = ∏ λᵢ and tr(A) = Σ λᵢ. Since every subgroup of a cyclic group is cyclic, it suffices to consider a generator g of prime order p. Two fair dice are rolled: P(sum ≥ 10) = 6/36 ≈ 0.167, and the variance of the sum is 35/6. Hence
  \begin{align} \sum_{k=1}^{n} k^2 &= \frac{n(n+1)(2n+1)}{6}. \end{align}
- |
  The aircraft, a twin-engined monoplane with a retractable undercarriage, first flew in 1936. Early models carried three 7.7 mm machine guns and up to 1,000 pounds of bombs, but proved vulnerable to fighters and were relegated to training and maritime patrol. Australia built a further 700 under licence. The sole surviving example, recovered from a Norwegian lake, is displayed at a museum in Ottawa alongside the medals of its pilot.
- |
  Is it ever right to lie? Kant thought not, even to a murderer at the door, because a maxim of deceit cannot be willed as universal law. Utilitarians reply that consequences are all that matter. Most of us, I suspect, believe something messier: that honesty is owed to people, and that some people forfeit it. Blessed are the merciful, says the Gospel, for they shall obtain mercy; the Buddha likewise counted right speech among the steps of the path.
- |
  ## Installation

  Run `pip install -r requirements.txt`, then copy `config.example.yml`:

  ```yaml
  server:
    port: 8080
    timeout: 30s
  ```

  | Option | Default | Description |
  |--------|---------|-------------|
  | `--verbose` | `false` | Log every request |

  > **Note:** versions before 2.0 are no longer supported. See [the guide](docs/upgrade.md).
- |
  长江是中国最长的河流，发源于青藏高原，最后在上海附近流入东海。沿岸地区人口密集，农业和工业都很发达。भारत में मानसून आमतौर पर जून में शुरू होता है। Hà Nội là thủ đô của Việt Nam. Wczoraj wieczorem padał deszcz. Kami akan berangkat besok pagi. Yarın sabah erken kalkmam gerekiyor.
- - {role: user, content: "I've been feeling overwhelmed at work and can't sleep. What should I do?"}
  - {role: assistant, content: "I'm sorry you're going through that. It may help to write down tomorrow's tasks before bed, so that your mind can let go of them, and to keep a regular schedule. If this has lasted more than a few weeks, please consider talking to a doctor. Would you like to tell me what feels most pressing?"}
- |
  He was drafted in the second round and spent three seasons in the minor leagues before joining Chicago, where he batted .312 with 28 home runs as a rookie. A knee injury ended his playing career in 1979. He then coached college basketball, served two terms in the Ohio legislature as a Democrat, and ran unsuccessfully for mayor. He died of cancer at the age of 71, survived by his wife and three children, and was posthumously inducted into the state's hall of fame.
- |
  impl<T: Clone> Stack<T> {
      pub fn peek(&self) -> Option<&T> {
          match self.items.last() { Some(top) => Some(top), None => None }
      }
  }

  CREATE TABLE orders (id BIGINT PRIMARY KEY, placed_at TIMESTAMP NOT NULL);
  UPDATE orders SET status = 'shipped' WHERE id IN (41, 42);

  template <typename It> void reverse(It first, It last) {
      while (first != last && first != --last) std::iter_swap(first++, last);
  }
- |
  The wind has combed the barley flat,
  the rooks go over, two by two;
  and all the things I meant to say
  are standing in the rain, like you.

  Nobody in the kingdom remembered when the dragon had last woken. The princess, who was twelve and tired of embroidery, stole a lantern and climbed the mountain to ask it herself.
- |
  Public-key cryptography lets two parties agree on a secret over an untrusted network. A browser checks the server's certificate, negotiates a cipher, and then encrypts each packet with a session key. The operating system schedules these threads, maps their virtual memory, and caches recently used pages. Machine learning systems add risks of their own, since training data can leak private information or encode bias.
- |
  Rising temperatures are shifting rainfall across the Sahel, where millet and sorghum are grown without irrigation. Farmers who let acacia stumps regrow have restored millions of hectares, improving soil fertility and storing carbon. Economists note that secure land tenure mattered more than subsidies. In the Andes, meanwhile, retreating glaciers threaten the water supply of Lima and La Paz, and volcanic ash preserves a record of earlier droughts.
- |
  class TestParser(unittest.TestCase):
      def setUp(self):
          self.parser = argparse.ArgumentParser(prog="tool")
          self.parser.add_argument("-o", "--output", help="where to write")

      async def test_stream(self):
          with self.assertRaises(TypeError):
              async for chunk in reader.iter_chunks(size=0x400):
                  yield chunk.decode("ascii").strip().split(",")
          self.assertEqual(sorted({k: v for k, v in pairs}.items(), key=lambda kv: kv[1]), [])
- |
  Vermeer left fewer than forty paintings, most of them quiet interiors lit from a window on the left. He used costly ultramarine even in shadows, and died in debt in Delft in 1675. The Impressionists admired his handling of light, as Picasso later admired West African masks. In cinema, Kurosawa's Rashomon (1950) retells a crime from four points of view; it won the Golden Lion at Venice and introduced Japanese film to Western audiences.
- - {role: user, content: "Summarize this in one sentence: The council met on Tuesday and, after a long debate about parking, agreed to close the high street to cars on Saturdays for a six-month trial."}
  - {role: assistant, content: "The council will try banning cars from the high street on Saturdays for six months."}
  - {role: user, content: "Now give it to me as JSON."}
  - {role: assistant, content: "{\"decision\": \"close the high street to cars\", \"days\": [\"Saturday\"], \"trial_months\": 6}"}
- |
  Der Rhein entspringt in den Schweizer Alpen und mündet in den Niederlanden in die Nordsee. Seit dem Mittelalter ist er eine der wichtigsten Handelsstraßen Europas. El gobierno anunció nuevas medidas para reducir el desempleo juvenil, aunque los sindicatos las consideran insuficientes. On ne voit presque plus d'hirondelles dans les villages où j'ai grandi.
- |
  Police said a 34-year-old man was arrested on Saturday night in connection with the robbery, and is due to appear in court next week. "We are appealing for any witnesses to come forward," a detective told reporters. Separately, the United Nations warned that thousands of refugees had fled renewed fighting near the border, as talks in Geneva between Russia, Turkey and Iran ended without a ceasefire.
- |
  A ball of mass m = 0.25 kg is thrown upward at 14 m/s. Taking g = 9.8 m/s², it rises h = v²/(2g) = 196/19.6 = 10 m. Balance the equation: 2H₂ + O₂ → 2H₂O. Which of the following is a noble gas? (A) nitrogen (B) argon (C) chlorine (D) sodium. Answer: B. Next, 847 × 36 = 30,492, and 15% of 2,360 is 354.
- |
  The Ottoman army besieged Vienna in 1683 and was routed by a relief force under the Polish king John III Sobieski. By the Treaty of Karlowitz the sultan ceded most of Hungary to the Habsburgs. Coffee, banking and printed newspapers spread through the empire's cities in the following decades, while serfs in the countryside remained bound to their lords. Napoleon occupied the capital twice, and the monarchy finally dissolved in November 1918.
- |
  Planning a weekend in Kyoto? Here are our top five tips for first-time visitors! Book your hotel early, especially in cherry blossom season, and buy a rail pass before you arrive. Our award-winning guides offer small-group tours from just £29 per person. Click here to subscribe to our newsletter. Copyright © 2021. All rights reserved. Privacy Policy | Terms of Use
- |
  Children typically babble by six months and combine words at around two years. Linguists disagree about how much grammar is innate, but deaf infants exposed to sign language pass the same milestones. Memory, too, is reconstructive: in one experiment, participants who were asked how fast two cars had "smashed" together later recalled broken glass that was never there. These findings suggest that teachers and juries alike should treat confidence with caution.
