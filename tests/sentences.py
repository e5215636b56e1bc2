"""Short support tickets and posts in several languages, written for the tests."""
# ruff: noqa: RUF001

FOREIGN = {
    "German": [
        *("Mein Paket ist immer noch nicht angekommen.", "Die Rechnung für März ist zu hoch."),
        *("Ich kann mich seit gestern nicht anmelden.", "Bitte schicken Sie mir ein neues Gerät."),
    ],
    "French": [
        *("Mon colis n'est toujours pas arrivé.", "La facture de mars est trop élevée."),
        *("Je ne peux plus me connecter depuis hier.", "Merci de me renvoyer un appareil neuf."),
    ],
    "Spanish": [
        *("Mi paquete todavía no ha llegado.", "La factura de marzo es demasiado alta."),
        *("No puedo iniciar sesión desde ayer.", "Por favor, envíenme un aparato nuevo."),
    ],
    "Russian": [
        *("Моя посылка до сих пор не пришла.", "Счёт за март слишком большой."),
        *("Со вчерашнего дня не могу войти.", "Пришлите мне, пожалуйста, новое устройство."),
    ],
    "Chinese": [
        "我的包裹还没有送到。",
        "三月的账单太贵了。",
        "从昨天起我就无法登录。",
        "请给我寄一台新设备。",
    ],
    "Japanese": [
        "荷物がまだ届いていません。",
        "三月の請求が高すぎます。",
        "昨日からログインできません。",
    ],
    "Korean": [
        "택배가 아직 도착하지 않았습니다.",
        "요금이 너무 많이 나왔어요.",
        "어제부터 로그인이 안 됩니다.",
    ],
    "Thai": ["พัสดุของฉันยังมาไม่ถึง", "ค่าบริการเดือนมีนาคมแพงเกินไป", "เข้าสู่ระบบไม่ได้ตั้งแต่เมื่อวาน"],
    "Hindi": [
        "मेरा पार्सल अभी तक नहीं आया है।",
        "मार्च का बिल बहुत ज़्यादा है।",
        "मैं कल से लॉग इन नहीं कर पा रहा हूँ।",
    ],
}
ENGLISH = {
    "tickets": [
        *("My parcel has still not arrived.", "The bill for March is too high."),
        *("I have not been able to log in since Monday.", "Please send me a new device."),
    ],
    "tweets": [
        *("omg u r sooo gr8 #blessed @bob http://t.co/x1", "lol ok😂😂", "ngl dis slaps fr 🔥🔥🔥"),
        *("smh cant even rn 💀", "yaaas queen ❤️❤️", "𝐛𝐢𝐠 𝐬𝐚𝐥𝐞 𝐭𝐨𝐝𝐚𝐲", "idk tbh ¯\\_(ツ)_/¯"),
    ],
    "medical": [
        *("pt c/o dyspnea, hx COPD, s/p CABG", "Metformin 500 mg po bid", "Hyperlipidemia"),
        *("acute myocardial infarction", "TNF-α 40 μg, Sjögren syndrome", "status epilepticus"),
    ],
    "technical": [
        *("NullPointerException at com.foo.Bar.java:12", "kubectl apply fails: CrashLoopBackOff"),
        *("segfault in libssl.so.3 on arm64", "npm ERR! ERESOLVE", "fix(ci): bump numpy to 2.1"),
    ],
}


def texts_of(sentences):
    return [(sentence,) for sentence in sentences]
